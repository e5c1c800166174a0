"""Measures disk speed to project each model's load time. This check never fails, and never calls the Hub."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from pool.config.schema import Config
from pool.errors import PoolError
from pool.node.preflight.report import Finding, Level, ModelRead, StorageReport
from pool.node.weights import hub, speed
from pool.sizing.fit import gigabytes
from pool.sizing.model_files import weights_in

MIN_BYTES = 16 << 20  # reading less would measure latency, not throughput
SLOW_S = 120.0


def examine(config: Config, base: Path) -> StorageReport:
    files = {name: _weights(config, name, base) for name in config.managed}
    by_disk: defaultdict[int, list[str]] = defaultdict(list)
    for name in filter(files.get, files):
        by_disk[next(iter(files[name])).stat().st_dev].append(name)
    reads, findings = {name: ModelRead(name) for name in files}, []
    for names in by_disk.values():
        sizes = {name: sum(files[name].values()) for name in names}
        largest = max(names, key=sizes.__getitem__)
        rate, finding = _measure(largest, files[largest])
        findings.append(finding)
        for name, size in sizes.items():
            reads[name] = ModelRead(name, size, rate and round(rate / 1e9, 3), rate and round(size / rate, 2))
    nothing = Finding("storage", Level.NOT_RUN, "no model's weights are here to read", "`pool pull` downloads them")
    return StorageReport(findings or [nothing], list(reads.values()))


def judge(folder: Path, rate: float, model: str, weight_bytes: int) -> Finding:
    read_s = weight_bytes / rate
    detail = f"{folder} reads at {gigabytes(rate)}/s, so the weights of {model} take {read_s:,.1f} s"
    if read_s > SLOW_S:
        return Finding("storage", Level.WARNING, detail, "keep weights on local flash: set HF_HOME, or source")
    return Finding("storage", Level.PASSED, detail)


def _measure(model: str, files: dict[Path, int]) -> tuple[float | None, Finding]:
    folder, size = next(iter(files)).parent, sum(files.values())
    if size < MIN_BYTES:
        return None, Finding("storage", Level.NOT_RUN, f"the weights in {folder} are too small to time")
    try:
        rate = speed.bytes_per_s(list(files))
    except TimeoutError:
        return None, Finding("storage", Level.WARNING, f"a read in {folder} hangs", "check its disk or mount")
    except OSError as error:
        return None, Finding("storage", Level.NOT_RUN, f"{folder} cannot be read past the page cache: {error.strerror}")
    return rate, judge(folder, rate, model, size)


def _weights(config: Config, name: str, base: Path) -> dict[Path, int]:
    """Returns the size of each of a model's weight files, or nothing if the model is not on this host."""
    source, revision = config.source_of(name), config.revision_of(name)
    with suppress(OSError, PoolError):  # `pool up` and `pool pull` report these errors
        if folder := hub.local_folder(source, base) or hub.cached_folder(source, revision):
            return {folder / each: size for each, size in weights_in(folder).items()}
    return {}
