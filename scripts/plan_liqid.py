"""Prints the table of docs/benchmarks.md: `pool plan` beside LIQID's published MI350P measurements.

.venv/bin/python scripts/plan_liqid.py
"""

import argparse
from bisect import bisect_left
from pathlib import Path

from pool.config import models_file
from pool.planning import planner
from pool.planning.jobs import Job, JobsFile, Targets
from pool.planning.published import LARGE, SMALL
from pool.planning.report import Plan
from pool.planning.subject import Finder
from pool.sizing.gpu_types import DEFAULT

PROMPT_TOKENS, OUTPUT_TOKENS = 2048, 256  # assumed: LIQID gives no request shape
USERS_PER_GPU = 128
# The SLA gives each answer 1 s of grace. This target with the grace equals 30 tokens/s without it.
STRICT_TOKENS_PER_S = (OUTPUT_TOKENS - 1) / ((OUTPUT_TOKENS - 1) / 30 - 1)


def plan(model: str, gpus: int, users: int, tokens_per_s: float = 30) -> Plan:
    job = Job(model=model, gpus=gpus, users=users, prompt_tokens=PROMPT_TOKENS, output_tokens=OUTPUT_TOKENS)
    file = JobsFile(job=[job], sla=Targets(tokens_per_s=tokens_per_s))
    groups = planner.grouped(file, Path("liqid"), Finder(models_file.SHIPPED, Path.cwd()), learned=[])
    return planner.plan(file, groups, DEFAULT, lambda model: None)


def most_users(model: str, gpus: int, tokens_per_s: float) -> int:
    return bisect_left(
        range(1, 16 * gpus), True, key=lambda users: not plan(model, gpus, users, tokens_per_s).promise_kept
    )


def row(model: str, gpus: int, users: int, published: int, ours: Plan) -> None:
    rate, simulated = ours.output_tokens_per_s, ours.models[0].simulated_gpus
    kept = "" if ours.promise_kept else " (SLA missed)"
    figures = f"{published:,} | {rate:,.0f}{kept} | {rate / published - 1:+.1%}"
    print(f"| {model} | {gpus} | {users:,} | {figures} | {simulated} |", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Model | GPUs | Users | LIQID, measured | Plan, projected | Error | GPUs simulated |")
    for gpus, published in SMALL.tokens_per_s.items():
        row("7B FP4", gpus, USERS_PER_GPU * gpus, published, plan("7b-fp4", users=USERS_PER_GPU * gpus, gpus=gpus))
    for label, tokens_per_s in {"72B FP8, the SLA": 30, "72B FP8, no grace": STRICT_TOKENS_PER_S}.items():
        for gpus, published in LARGE.tokens_per_s.items():
            users = most_users("72b-fp8", gpus, tokens_per_s)
            row(label, gpus, users, published, plan("72b-fp8", gpus, users, tokens_per_s))
    print(f"Power at 30 GPUs: {plan('7b-fp4', users=30, gpus=30).power_kw} kW, against about 22")


if __name__ == "__main__":
    main()
