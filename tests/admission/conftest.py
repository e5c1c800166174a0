"""Helpers that run admission over the stub engine's timing, in virtual time."""

import random

from pool.bench import workload
from pool.bench.results import summarize
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import Load, RequestSpec
from pool.engines.stub import setup
from router.admission.estimate.text import Text
from router.admission.ticket import Demand
from router.protocol import Sla

SLA = Sla()
_rng = random.Random(0)
CHAT = [
    RequestSpec(int(_rng.lognormvariate(6.8, 0.7)) % 8000 + 1, int(_rng.lognormvariate(5, 0.8)) + 1)
    for _ in range(2000)
]


def engines(count, model="72b-fp8", *flags, **options):
    return [Engine(*setup.hardware(setup.parse_flags(["serve", model, *flags])), **options) for _ in range(count)]


def simulation(count=1, model="72b-fp8", **options):
    return Simulation(engines(count, model), SLA, **options)


def run(sim, rate, seconds, shapes=CHAT, unstreamed=0):
    rng = random.Random(1)
    samples = sim.run(Load(workload.mixed(workload.poisson(shapes, rate, rng), unstreamed, 0, rng), seconds))
    return summarize("", samples, sim.admission.profile.sla, 0, seconds)


def play(sim, requests):
    requests = sorted(requests, key=lambda request: request.at)
    return sim.run(Load(iter(requests), requests[-1].at + 1))


def demand(tokens, **fields):
    return Demand(Text(letters=3.2 * tokens, spaces=0.8 * tokens), **fields)
