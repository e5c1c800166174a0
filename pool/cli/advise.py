"""`pool advise`."""

import shlex

from pool.admin.client import AdminClient
from pool.cli.output import gpus_cell, say, say_json, say_table
from pool.domain.advice import Advice, Gain
from pool.scheduling.rebalance import Cooldown
from pool.store.folder import StateFolder


def show_advice(state: StateFolder, as_json: bool) -> None:
    advice = AdminClient(state).advice()
    if as_json:
        return say_json(advice)
    if not advice.models:
        return say("All models run at their urls, so there is no GPU to move.")
    rows = [
        (
            f"{it.name} and {it.adapters} adapter{'s' * (it.adapters > 1)}" if it.adapters else it.name,
            gpus_cell(it.cards, it.gpus_per_replica, it.gpu_share),
            f"{it.busy:.0%}",
            f"{it.refused:.0%}",
            f"{it.late:.1%}",
            "unknown" if it.load_s is None else f"{it.load_s:.0f} s",
        )
        for it in advice.models
    ]
    say_table(("MODEL", "GPUS", "BUSY", "WORK REFUSED", "LATE", "LOAD TIME"), rows)
    few = (
        ", since the GPUs last changed, which is too short to be reliable" if advice.window_s < Cooldown.LEAST_S else ""
    )
    say(f"\nProjected from the last {advice.window_s} s{few}.\n{_move(advice)}\n{_next_gpu(advice)}")


def _move(advice: Advice) -> str:
    if (move := advice.move) is None:
        return "No move would gain more than it costs."
    how = _how(advice, f"move {move.gpu} {shlex.quote(move.model)}")
    gained = f"it would gain {move.tokens_per_s:,.0f} output tokens/s"
    lost = f"{' and '.join(move.donors) or move.from_model} would lose {move.lost_tokens_per_s:,.0f}"
    moved = f"{move.gpu} and {move.gpus - 1} more" if move.gpus > 1 else move.gpu
    if not move.tokens_per_s:
        return f"Move {moved} to {move.model}, which has too few GPUs; {lost} output tokens/s.\n{how}"
    return f"Move {moved} to {move.model}: {gained}, and {lost}.{_money(move)}\n{how}"


def _how(advice: Advice, command: str) -> str:
    return "The pool does that itself." if advice.rebalance else f"  pool {command}"


def _next_gpu(advice: Advice) -> str:
    if (gain := advice.next_card) is None:
        return "Another GPU would add nothing: no model that has room to grow refuses requests."
    if gain.gpu:
        how = _how(advice, f"add-gpu {gain.gpu} --model {shlex.quote(gain.model)}")
        return f"{gain.model} has too few GPUs, and {gain.gpu} has room for it.\n{how}"
    more = f"The next {gain.gpus} GPUs" if gain.gpus > 1 else "The next GPU"
    if not gain.tokens_per_s:
        return f"{more} should go to {gain.model}, which has served too little to say what it would add."
    return f"{more} would add {gain.tokens_per_s:,.0f} output tokens/s to {gain.model}.{_money(gain)}"


def _money(gain: Gain) -> str:
    return "" if gain.usd_per_day is None else f" That is ${gain.usd_per_day:,.2f} more a day."
