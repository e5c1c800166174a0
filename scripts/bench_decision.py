#!/usr/bin/env python3
"""Times one admission decision, with 30 replicas and 3,840 running streams. Exits 1 if the median is over 100 µs.

Every prompt has 2,000 tokens. Half are a system prompt that all replicas have cached, and the rest are unique.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections import deque

from router.admission.controller import Admission
from router.admission.estimate.text import Text
from router.admission.ticket import Demand, Result, Stage, Ticket
from router.protocol import ReplicaSpec, Sla

REPLICAS, STREAMS, DECISIONS = 30, 3840, 20_000
STEP_S, OUTPUT_TOKENS = 0.0288, 512
GAP_S = OUTPUT_TOKENS * STEP_S / STREAMS
TARGET_US = 100


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    admission, now, fresh = Admission(), 0.0, itertools.count(100)
    replicas = [ReplicaSpec(str(index), "", "", "") for index in range(REPLICAS)]
    running: deque[Ticket] = deque()
    times_us = []
    for index in range(3 * STREAMS + DECISIONS):
        if index in (0, 2 * STREAMS):  # admission is off at first, while the replicas fill up and costs are learned
            admission.configure(Sla(enforce=index > 0), replicas)
        blocks = [*range(8), *itertools.islice(fresh, 8)]
        demand = Demand(Text(letters=6400, spaces=1600), blocks, max_tokens=OUTPUT_TOKENS)
        began_at = time.perf_counter()
        ticket = admission.submit(demand, now)
        times_us.append(1e6 * (time.perf_counter() - began_at))
        if ticket.stage is not Stage.PLACED:
            sys.exit(f"Request {index} was not admitted, so the load is not what it should be.")
        now += GAP_S
        admission.first_token(ticket, lambda at=now: 1 + int((now - at) / STEP_S), now)  # noqa: B023
        running.append(ticket)
        if len(running) > STREAMS:
            admission.end(running.popleft(), Result(2000, OUTPUT_TOKENS), now)
        if not index % 10:
            admission.tick(now)
    cuts = statistics.quantiles(times_us[-DECISIONS:], n=100)
    print(f"A decision takes {cuts[49]:.0f} µs at the median, {cuts[89]:.0f} µs at P90 and {cuts[98]:.0f} µs at P99.")
    sys.exit(cuts[49] > TARGET_US)


if __name__ == "__main__":
    main()
