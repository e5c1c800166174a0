"""`pool gpus`: lists the host's GPUs."""

from itertools import starmap
from pathlib import Path

from pool.cli.output import say, say_json, say_table
from pool.domain.gpu import Gpu
from pool.node.hardware.detection import detect, no_gpu_advice

_JSON_FIELDS = ("id", "name", "pci_address", "memory_bytes", "numa_node", "usable", "problems")


def problem_lines(gpus: list[Gpu]) -> list[str]:
    return [f"{gpu.id} is unusable: {problem}." for gpu in gpus for problem in gpu.problems]


def show_gpus(sysfs: Path, as_json: bool) -> None:
    gpus = (host := detect(sysfs)).gpus()
    if as_json:
        rows = [{"index": index} | {key: getattr(gpu, key) for key in _JSON_FIELDS} for index, gpu in enumerate(gpus)]
        say_json({"gpus": rows})
    elif not gpus:
        say(no_gpu_advice(sysfs))
    else:
        say_table(("#", "GPU", "TYPE", "PCI ADDRESS", "MEMORY", "NUMA", "USABLE"), starmap(_row, enumerate(gpus)))
        if notes := list(filter(None, [*problem_lines(gpus), host.describe_selection()])):
            say("\n".join(["", *notes]))


def _row(index: int, gpu: Gpu) -> tuple[object, ...]:
    memory = "unknown" if gpu.memory_bytes is None else f"{gpu.memory_bytes / 2**30:.0f} GiB"
    return index, gpu.id, gpu.name, gpu.pci_address, memory, gpu.numa_node, "yes" if gpu.usable else "no"
