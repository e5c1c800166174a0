"""Prints the report of `pool bench`."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from pool.bench.agent_results import AgentReport
from pool.bench.results import Percentiles, Report, Run, Source, Summary
from pool.cli.bench_options import BenchOptions, Preset
from pool.cli.output import say, say_json, say_table
from pool.errors import PoolError
from router.protocol import Sla

_SOURCES = {
    Source.MEASURED: "Measured",
    Source.STUB: "On stub engines, whose speed is simulated",
    Source.SIMULATED: "Simulated in virtual time",
}
MAX_COLUMNS = 4


class Column(NamedTuple):
    label: str
    figures: dict[str, str | None]
    errors: dict[str, int]


def say_report(report: Report, runs: list[Run], options: BenchOptions) -> None:
    if not any(run.sent for run in report.runs):
        raise PoolError("No request was sent after the warm-up. Raise --seconds, or the load.")
    title = title_of(report)
    if options.as_json:
        say_json(report)
    else:
        _say_tables(title, report, options.preset is Preset.INTERACTIVE)
    if options.plot:
        from pool.bench import plot

        try:
            plot.draw(options.plot, title, runs, Sla(True, report.ttft_target_s, report.tokens_per_s))
        except OSError as error:
            raise PoolError(f"Cannot write {options.plot}: {error.strerror}.") from None
        print(f"The plot is in {options.plot}.", file=sys.stderr)
    if any(run.sent and run.failed == run.sent for run in report.runs):
        raise PoolError("Every request of a run failed. The report gives the causes.")


def title_of(report: Report | AgentReport) -> str:
    pace = f" and {report.tokens_per_s:g} tokens/s with 1 s of grace" if report.tokens_per_s else ""
    replicas = f" on {report.replicas} x MI350P" if report.replicas else ""
    return f"{_SOURCES[report.source]}: {report.model}{replicas}. Targets: {report.ttft_target_s:g} s{pace}."


def say_columns(columns: Sequence[Column]) -> None:
    for start in range(0, len(columns), MAX_COLUMNS):
        shown = columns[start : start + MAX_COLUMNS]
        rows = [(name, *(it.figures[name] for it in shown)) for name in shown[0].figures]
        say()
        say_table(("", *(it.label for it in shown)), rows)
    for column in columns:
        for cause, count in column.errors.items():
            say(f"\n{column.label}: {count} failed with {cause}")


def _say_tables(title: str, report: Report, searched: bool) -> None:
    say(title)
    say_columns([Column(run.label, _figures(run), run.errors) for run in report.runs])
    for run in report.runs:
        if cap := run.cap:
            say(f"\n{run.label}: {cap.requests} open on each replica, and a queue of up to {cap.wait_s:g} s.")
    if searched:
        say(f"\nThe highest load that keeps both targets with at most 1% unserved: {report.highest_carried or 'none'}.")


def _figures(run: Summary) -> dict[str, str | None]:
    def share(count: int, total: int = run.sent) -> str:
        return f"{count / max(total, 1):.1%}"

    kept = "kept" if run.ttft_s else "kept in total time; TTFT unknown"
    bands = [f"up to {band.up_to_prompt_tokens:,}: {share(band.refused, band.sent)}" for band in run.refusals_by_length]
    return {
        "SLA": None if run.on_pace is None else kept if run.promise_kept else "BROKEN",
        "TTFT P50 / P90 / P99, s": _spread(run.ttft_s, 1, ".2f"),
        "TTFT P99 with flex, s": None if run.ttft_p99_all_s is None else f"{run.ttft_p99_all_s:.2f}",
        "Inter-token P50 / P90 / P99, ms": _spread(run.inter_token_s, 1000, ".1f"),
        "On pace": None if run.on_pace is None else f"{run.on_pace:.1%}",
        "Good requests/s": f"{run.good_requests_per_s:,.2f}",
        "Good tokens/s, prompt and output": f"{run.good_tokens_per_s:,.0f}",
        "Output tokens/s, good or not": f"{run.output_tokens_per_s:,.0f}",
        "Sent": f"{run.sent:,}",
        "Refused / flex / failed": " / ".join(map(share, (run.refused, run.flex, run.failed))),
        "Refused, by prompt tokens": "; ".join(bands) or None,
        "Prompt tokens cached": f"{run.cached_share:.1%}",
    }


def _spread(figures: Percentiles | None, scale: float, form: str) -> str | None:
    return " / ".join(f"{scale * it:{form}}" for it in (figures.p50, figures.p90, figures.p99)) if figures else None
