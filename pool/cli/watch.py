"""`pool status --watch`: the dashboard in a terminal."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from pool.admin.client import AdminClient
from pool.admin.view import History, View
from pool.cli.output import printable, say_json
from pool.control.operations.messages import Phase
from pool.domain.status import GpuStatus, ModelStatus, Status
from pool.domain.verdict import Condition
from pool.errors import PoolError
from pool.store.folder import StateFolder

TIMEOUT_S = 6.0
RETRY_S = 2.0
SPARK_SPANS = 12
SPARK_WIDTH = 100  # A narrower terminal would wrap the sparklines.
LAST_LINES = 5
GPU_COLUMN_WIDTH = 88

_UNFINISHED = (Phase.QUEUED, Phase.RUNNING, Phase.ROLLING_BACK)
_BARS = "▁▂▃▄▅▆▇█"
_STYLES = {
    **dict.fromkeys(("critical", "quarantined", "failed", "error"), "bold red"),
    **dict.fromkeys(("warning", "draining", "checking", "starting"), "yellow"),
    **dict.fromkeys(("good", "ready"), "green"),
}


def keep_showing(state: StateFolder, as_json: bool) -> None:
    console, last = Console(stderr=as_json), None
    with contextlib.suppress(KeyboardInterrupt), _screen(console, in_place=not as_json) as show:
        for turn in itertools.count():
            try:
                view = AdminClient(state, TIMEOUT_S).view(wait=turn > 0)
            except PoolError as error:
                lead, style = (
                    ("The pool has stopped.", "") if last is Condition.STOPPING else ("Lost the pool.", "error")
                )
                show(_text(f"{lead} {error} Trying again.", style))
                time.sleep(RETRY_S)
                continue
            if as_json:
                say_json(view.status, indent=-1)
            else:
                show(Group(*_sections(view, console.width)))
            if (last := view.status.verdict.condition) is Condition.STOPPING:  # A stopping pool answers at once.
                time.sleep(RETRY_S)


@contextlib.contextmanager
def _screen(console: Console, in_place: bool) -> Iterator[Callable[[RenderableType], None]]:
    if in_place and console.is_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            yield lambda frame: live.update(frame, refresh=True)
    else:
        yield console.print


def _sections(view: View, width: int) -> Iterator[RenderableType]:
    status = view.status
    models = sorted(status.models, key=lambda model: list(Condition).index(model.verdict.condition))
    yield _text(status.verdict.headline, status.verdict.severity)
    yield from (_text(str(concern), concern.condition.severity) for concern in status.verdict.concerns)
    yield _text(_summary(status))
    header = "MODEL", "VERDICT", "TTFT P99/TARGET", "WITH FLEX", "REFUSED", "FLEX", "CACHED", "TOKENS/S"
    histories = view.histories if width >= SPARK_WIDTH else {}
    yield _table(header, (_model_row(model, histories.get(model.name)) for model in models))
    if gpus := sorted(status.gpus, key=lambda gpu: gpu.numa_node or 0):
        header = "SOCKET", "#", "MODEL", "STATE", "LOAD", "MEMORY", "TEMP", "POWER"
        half = (len(gpus) + 1) // 2 if len(gpus) > 8 and width >= 2 * GPU_COLUMN_WIDTH else len(gpus)
        (columns := Table.grid(padding=(0, 4))).add_row(
            *(_table(header, map(_gpu_row, it)) for it in (gpus[:half], gpus[half:]) if it)
        )
        yield columns
    yield Text()
    yield from (_text(f"{it.name} is {it.phase}: {it.text}") for it in view.operations if it.phase in _UNFINISHED)
    yield from (_text(f"{it.level}: {it.subject}: {it.text}", it.level) for it in view.notices[:LAST_LINES])
    for event in view.events[:LAST_LINES]:
        yield _text(f"{time.strftime('%H:%M:%S', time.localtime(event.at))} {event.text}", event.level)


def _summary(status: Status) -> str:
    parts = [f"{status.url}/v1 is {status.readiness}", "figures of the last 5 minutes"]
    if status.power_w is not None:
        parts.append(f"{status.power_w:,.0f} W, {status.tokens_per_joule or 0:.2f} tokens/J")
    return "; ".join(parts + ["all simulated"] * (status.backend == "stub"))


def _model_row(model: ModelStatus, history: History | None) -> Sequence[str | Text]:
    recent, rates = model.recent, history.output_tokens_per_s[-SPARK_SPANS:] if history else []
    spark = "".join(_BARS[round((len(_BARS) - 1) * rate / (max(rates) or 1))] for rate in rates)
    ttfts = f"{_shown(model.ttft_p99_s, '.2f')}/{model.ttft_target_s:g} s", _shown(model.ttft_p99_all_s, ".2f", " s")
    shares = (_shown(each, ".0%") for each in (recent.refused_share, recent.flex_share, recent.cached_share))
    verdict = _text(model.verdict.condition.replace("_", " "), model.verdict.severity)
    return model.name, verdict, *ttfts, *shares, f"{recent.output_tokens_per_s:,.0f} {spark}"


def _gpu_row(gpu: GpuStatus) -> Sequence[str]:
    it = gpu.sensors
    memory = _shown(it.memory_used_bytes and it.memory_used_bytes / 2**30, ".0f", " GiB")
    readings = _shown(it.load, ".0%"), memory, _shown(it.temperature_c, ".0f", " °C"), _shown(it.power_w, ".0f", " W")
    return _shown(gpu.numa_node, "d"), str(gpu.index), gpu.use, gpu.state, *readings


def _table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Group:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell, cell) for cell in row))
    return Group(Text(), table)


def _text(text: str, word: str = "") -> Text:
    return Text(printable(text), _STYLES.get(word, ""))


def _shown(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"
