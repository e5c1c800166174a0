"""`pool status --watch`: the dashboard in a terminal."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from pool.admin.client import AdminClient
from pool.admin.view import History, View
from pool.cli.output import printable, say_json
from pool.domain.status import GpuStatus, ModelStatus, SlaVerdict, Status
from pool.errors import PoolError
from pool.store.folder import StateFolder

REFRESH_S = 2.0
SPARK_SPANS = 12
SPARK_WIDTH = 100  # A narrower terminal would wrap the sparklines.
LAST_LINES = 5
GPU_COLUMN_WIDTH = 88

_BARS = "▁▂▃▄▅▆▇█"
_STYLES = {
    **dict.fromkeys(("down", "broken", "failing", "quarantined", "failed", "error"), "bold red"),
    **dict.fromkeys(("refusing", "warning", "draining", "checking", "starting"), "yellow"),
    **dict.fromkeys(("kept", "ready"), "green"),
}


def keep_showing(state: StateFolder, as_json: bool) -> None:
    console = Console(stderr=as_json)
    with contextlib.suppress(KeyboardInterrupt), _screen(console, in_place=not as_json) as show:
        while True:
            try:
                view = AdminClient(state, 2 * REFRESH_S).view()
            except PoolError as error:
                show(_text(f"Lost the pool. {error} Trying again.", "error"))
            else:
                if as_json:
                    say_json(view.status, indent=-1)
                else:
                    show(Group(*_sections(view, console.width)))
            time.sleep(REFRESH_S)


@contextlib.contextmanager
def _screen(console: Console, in_place: bool) -> Iterator[Callable[[RenderableType], None]]:
    if in_place and console.is_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            yield lambda frame: live.update(frame, refresh=True)
    else:
        yield console.print


def _sections(view: View, width: int) -> Iterator[RenderableType]:
    status = view.status
    models = sorted(status.models, key=lambda model: list(SlaVerdict).index(model.recent.verdict))
    yield _text(_headline(status))
    yield from (_text(problem, "error") for problem in filter(None, (*status.problems, status.bmc_problem)))
    header = "MODEL", "SLA", "TTFT P99/TARGET", "WITH FLEX", "REFUSED", "FLEX", "CACHED", "TOKENS/S"
    histories = view.histories if width >= SPARK_WIDTH else {}
    yield _table(header, (_model_row(model, histories.get(model.name)) for model in models))
    yield from (
        _text(f"{it.name}: {it.recent.why}.", it.recent.verdict)
        for it in models
        if it.recent.why and it.recent.verdict is not SlaVerdict.WAITING
    )
    if gpus := sorted(status.gpus, key=lambda gpu: gpu.numa_node or 0):
        header = "SOCKET", "#", "MODEL", "STATE", "LOAD", "MEMORY", "TEMP", "POWER"
        half = (len(gpus) + 1) // 2 if len(gpus) > 8 and width >= 2 * GPU_COLUMN_WIDTH else len(gpus)
        (columns := Table.grid(padding=(0, 4))).add_row(
            *(_table(header, map(_gpu_row, it)) for it in (gpus[:half], gpus[half:]) if it)
        )
        yield columns
    yield Text()
    yield from (_text(f"{it.level}: {it.subject}: {it.text}", it.level) for it in view.notices[:LAST_LINES])
    for event in view.events[:LAST_LINES]:
        yield _text(f"{time.strftime('%H:%M:%S', time.localtime(event.at))} {event.text}", event.level)


def _headline(status: Status) -> str:
    parts = [f"{status.url}/v1 is {status.readiness}", "figures of the last 5 minutes"]
    if status.power_w is not None:
        parts.append(f"{status.power_w:,.0f} W, {status.tokens_per_joule or 0:.2f} tokens/J")
    return "; ".join(parts + ["all simulated"] * (status.backend == "stub"))


def _model_row(model: ModelStatus, history: History | None) -> Sequence[str]:
    recent, rates = model.recent, history.output_tokens_per_s[-SPARK_SPANS:] if history else []
    spark = "".join(_BARS[round((len(_BARS) - 1) * rate / (max(rates) or 1))] for rate in rates)
    ttfts = f"{_shown(model.ttft_p99_s, '.2f')}/{model.ttft_target_s:g} s", _shown(model.ttft_p99_all_s, ".2f", " s")
    shares = (_shown(each, ".0%") for each in (recent.refused_share, recent.flex_share, recent.cached_share))
    return model.name, recent.verdict, *ttfts, *shares, f"{recent.output_tokens_per_s:,.0f} {spark}"


def _gpu_row(gpu: GpuStatus) -> Sequence[str]:
    it = gpu.sensors
    memory = _shown(it.memory_used_bytes and it.memory_used_bytes / 2**30, ".0f", " GiB")
    readings = _shown(it.load, ".0%"), memory, _shown(it.temperature_c, ".0f", " °C"), _shown(it.power_w, ".0f", " W")
    return _shown(gpu.numa_node, "d"), str(gpu.index), gpu.use, gpu.state, *readings


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Group:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(_text(cell, cell) for cell in row))
    return Group(Text(), table)


def _text(text: str, word: str = "") -> Text:
    return Text(printable(text), _STYLES.get(word, ""))


def _shown(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"
