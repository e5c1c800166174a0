"""pool bench"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import uvloop
from msgspec import structs

from pool.bench import live, series, traces
from pool.bench.cap import CappedAdmission, tune
from pool.bench.gate import Gate
from pool.bench.results import Cap, Report, Run, Sample, Source, Summary, summarize
from pool.bench.series import Point, Traffic
from pool.bench.simulation import Simulation
from pool.bench.workload import WARM_UP_SHARE, RequestSpec
from pool.cli import bench_pool, bench_subject
from pool.cli.bench_agents import bench_agents
from pool.cli.bench_options import BenchOptions, Preset, numbers
from pool.cli.bench_pool import CAPPED, SIDES
from pool.cli.bench_progress import Bars
from pool.cli.bench_report import say_report
from pool.cli.bench_subject import Stubs
from pool.cli.output import say
from pool.engines.stub import setup
from pool.errors import UsageError
from router.http.listener import raise_file_limit
from router.protocol import Sla

MAX_RATE = 10_000
MAX_REQUESTS = 2_000_000  # in an open-loop run; a sample of each is kept
COMPARED = RequestSpec(2048, 128)
# The rate for each replica is about five times what a 70B replica can serve. The runs together take under a minute.
COMPARED_RATE, COMPARED_S = 4.5, 20.0

PRESET_USERS = {Preset.THROUGHPUT: [128], Preset.LONG_ANSWERS: [8, 64], Preset.INTERACTIVE: []}

TUNED_REPLICAS, TUNED_S = 4, 120  # a larger or longer run is cut to this to tune its cap, which takes many simulations

Runner = Callable[[Point], Awaitable[Run]]


def bench(options: BenchOptions) -> None:
    options.check()
    raise_file_limit()
    if options.preset is Preset.AGENTS:
        return bench_agents(options)
    with Bars() as bars:
        session = _Bench(options, bars)
        report = uvloop.run(session.run())
    say_report(report, session.runs, options)


class _Bench:
    def __init__(self, options: BenchOptions, bars: Bars) -> None:
        self.runs: list[Run] = []
        self._options = options
        self._bars = bars
        self._traffic, self._points = _traffic(options), _points(options, options.stub_replicas)
        self._sla = Sla()
        self._carried: list[tuple[int, str]] = []  # The users and the label of each run of a search that passed.
        shapes = self._traffic.shapes
        if options.trace and not shapes[-1].at and any(not point.users for point in self._points):
            raise UsageError(f"All requests in {options.trace} have one timestamp. Replay it with --concurrency.")
        for point in self._points:
            rate = self._traffic.rate_at(point)
            if rate > MAX_RATE or rate * self._traffic.seconds > MAX_REQUESTS:
                limits = f"{MAX_RATE:,} requests a second and {MAX_REQUESTS:,} in all"
                raise UsageError(f"A run may have {limits}. Set a lower --rate or --seconds.")

    async def run(self) -> Report:
        options = self._options
        if not (options.simulate or options.compare):
            return await self._against_addresses()
        stubs = bench_subject.stubs(options)
        self._sla = stubs.sla
        caps = {point: self._tune(stubs, point) for point in self._points if options.compare}
        await (self._simulate_all if options.simulate else self._compare_live)(stubs, caps)
        return self._report(Source.SIMULATED if options.simulate else Source.STUB, stubs.model, stubs.replicas)

    async def _against_addresses(self) -> Report:
        servers = await bench_subject.servers(self._options)
        self._sla = servers.sla
        for target in servers.targets:
            await self._sweep(partial(self._send, target, target.url if len(servers.targets) > 1 else ""))
        return self._report(servers.source, servers.model, None)

    async def _simulate_all(self, stubs: Stubs, caps: dict[Point, Cap]) -> None:
        async def simulate(side: str, enforce: bool, point: Point) -> Run:
            sla = structs.replace(self._sla, enforce=enforce)
            simulation = Simulation(stubs.engines(), sla, seed=self._options.seed)
            samples = simulation.run(self._traffic.load(point), self._bars.follow(_label(side, point)))
            return _judged(_label(side, point), samples, self._traffic, sla)

        for side, enforce in SIDES.items() if self._options.compare else [("", True)]:
            await self._sweep(partial(simulate, side, enforce))
        self.runs += [_simulate_cap(stubs, self._traffic, point, cap) for point, cap in caps.items()]

    async def _compare_live(self, stubs: Stubs, caps: dict[Point, Cap]) -> None:
        name = setup.parse_flags(stubs.args).served_model_name

        async def send_capped(urls: list[str]) -> None:
            for point, cap in caps.items():
                run = await self._send(live.Target(urls[0], name, gate=Gate(cap, urls)), CAPPED, point)
                run.summary.cap = cap
                self.runs.append(run)

        async with bench_pool.stub_pool(stubs.args, stubs.replicas, self._sla) as (url, capped_urls):
            sides = [partial(self._send, live.Target(url, side), side) for side in SIDES]
            await asyncio.gather(*map(self._sweep, sides), send_capped(capped_urls))
        self.runs.sort(key=lambda run: run.summary.label.partition(",")[0])

    def _tune(self, stubs: Stubs, point: Point) -> Cap:
        say(f"Tuning a cap for {point} in the simulator.", aside=True)
        traffic = replace(self._traffic, seconds=min(self._traffic.seconds, TUNED_S))
        if stubs.replicas > TUNED_REPLICAS:
            point, stubs = (
                traffic.scaled(point, TUNED_REPLICAS / stubs.replicas),
                replace(stubs, replicas=TUNED_REPLICAS),
            )

        def trial(cap: Cap) -> Summary:
            return _simulate_cap(stubs, traffic, point, cap).summary

        return tune(trial, self._sla.ttft_s)

    async def _sweep(self, run_at: Runner) -> None:
        async def try_at(point: Point) -> Run:
            if (run := await run_at(point)).summary.is_carried:
                self._carried.append((point.users or 0, run.summary.label))
            return run

        runs = [await run_at(point) for point in self._points] or await series.search(try_at)
        self.runs += runs

    async def _send(self, target: live.Target, side: str, point: Point) -> Run:
        samples = await live.run(target, self._traffic.load(point), self._bars.follow(_label(side, point)))
        return _judged(_label(side, point), samples, self._traffic, self._sla)

    def _report(self, source: Source, model: str, replicas: int | None) -> Report:
        return Report(
            source=source,
            model=model,
            replicas=replicas,
            ttft_target_s=self._sla.ttft_s,
            tokens_per_s=self._sla.tokens_per_s,
            highest_carried=max(self._carried)[1] if self._carried else None,
            runs=[run.summary for run in self.runs],
        )


def _simulate_cap(stubs: Stubs, traffic: Traffic, point: Point, cap: Cap) -> Run:
    simulation = Simulation(
        stubs.engines(), stubs.sla, calibrate=False, admission=CappedAdmission(cap), seed=traffic.seed
    )
    run = _judged(_label(CAPPED, point), simulation.run(traffic.load(point)), traffic, stubs.sla)
    run.summary.cap = cap
    return run


def _judged(label: str, samples: list[Sample], traffic: Traffic, sla: Sla) -> Run:
    start = WARM_UP_SHARE * traffic.seconds
    return Run(samples, start, summarize(label, samples, sla, start, traffic.seconds))


def _label(side: str, point: Point) -> str:
    return f"{side}, {point}" if side else str(point)


def _traffic(options: BenchOptions) -> Traffic:
    if options.preset is Preset.LONG_ANSWERS:
        shape = RequestSpec(128, 2048)
    else:
        shape = COMPARED if options.compare else RequestSpec(2048, 256)
    shape = RequestSpec(options.input_tokens or shape.prompt_tokens, options.output_tokens or shape.output_tokens)
    shapes = traces.load(options.trace) if options.trace else [shape]
    usual_s = 120 if options.simulate else COMPARED_S if options.compare else 30
    seconds = options.seconds or max(usual_s, min(shape.output_tokens / 10, 600))  # three answers at the usual pace
    return Traffic(shapes, bool(options.trace), seconds, options.unstreamed, options.flex, options.seed)


def _points(options: BenchOptions, replicas: int) -> list[Point]:
    """Returns the load of each run. The list is empty for the `interactive` preset, which searches for its loads."""
    if options.preset:
        return list(map(Point, PRESET_USERS[options.preset]))
    if options.concurrency is not None:
        return [Point(int(each)) for each in numbers("--concurrency", options.concurrency, series.MAX_USERS, True)]
    if options.rate is not None:
        return [Point(rate=each) for each in numbers("--rate", options.rate, MAX_RATE, False)]
    return [Point() if options.trace else Point(rate=COMPARED_RATE * replicas) if options.compare else Point(8)]
