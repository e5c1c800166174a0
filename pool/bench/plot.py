"""Plots a benchmark: each request's TTFT, the outcomes of the requests, and the goodput."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from pool.bench.results import Run, Sample, SampleStatus
from router.protocol import Sla

MAX_POINTS = 1500  # for each run
_COLORS = {"met the SLA": "#2a9d5c", "missed it": "#d1432f", "flex": "#5b8fd1", "refused": "#b8b8b8", "failed": "k"}
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def draw(path: Path, title: str, runs: Sequence[Run], sla: Sla) -> None:
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(11, 5 + 0.3 * len(runs)), layout="constrained")
        figure.suptitle(title)
        axes = figure.subplot_mosaic([["ttft", "ttft"], ["statuses", "goodput"]], height_ratios=[8, 1 + len(runs)])
        ttft, statuses, goodput = axes["ttft"], axes["statuses"], axes["goodput"]
        for run in runs:
            started = [each for each in run.samples if (each.ttft_s is not None and not each.flex) or each.is_lost(sla)]
            shown = started[:: len(started) // MAX_POINTS + 1]
            ttft.scatter([it.sent_at for it in shown], [it.waited_s for it in shown], s=12, label=run.summary.label)
        ttft.axhline(sla.ttft_s, color="k", linestyle="--", linewidth=1, label=f"target, {sla.ttft_s:g} s")
        ttft.set(xlabel="sent at, s", ylabel="time to first token, s", ylim=(0, None))
        ttft.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

        rows, left = range(len(runs)), [0.0] * len(runs)
        counts = [Counter(_category(each, sla) for each in run.samples if each.sent_at >= run.start) for run in runs]
        for status, color in _COLORS.items():
            shares = [100 * count[status] / max(count.total(), 1) for count in counts]
            if any(shares):
                statuses.barh(rows, shares, left=left, color=color, label=status)
            left = [before + share for before, share in zip(left, shares, strict=True)]
        statuses.set_yticks(rows, [run.summary.label for run in runs])
        statuses.set(xlabel="requests, %", xlim=(0, 100))
        statuses.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False, fontsize="small")
        goodput.barh(rows, [run.summary.good_tokens_per_s for run in runs], color=_COLORS["met the SLA"])
        goodput.set(xlabel="good tokens/s, prompt and output", yticks=[], xlim=(0, None))
        for each in (statuses, goodput):
            each.invert_yaxis()
        figure.savefig(path, dpi=110)


def _category(sample: Sample, sla: Sla) -> str:
    if sample.status is not SampleStatus.SERVED:
        return sample.status.name.lower()
    return "flex" if sample.flex else "met the SLA" if sample.is_good(sla) else "missed it"
