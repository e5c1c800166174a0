"""pool bench"""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from functools import partial

import uvloop
from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pool.admin.client import AdminClient, NotRunningError
from pool.bench import live, series, traces
from pool.bench.results import Report, Run, Sample, SampleStatus, Source, summarize
from pool.bench.series import Point, Traffic
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import WARM_UP_SHARE, RequestSpec
from pool.cli import bench_pool
from pool.cli.bench_options import BenchOptions, Preset, numbers
from pool.cli.bench_report import say_report
from pool.cli.output import printable, say
from pool.config import models_file
from pool.config.schema import Config, Locations, Model, base_url
from pool.domain.backend import Backend
from pool.domain.status import Status
from pool.engines.stub import setup
from pool.engines.vllm import command
from pool.errors import PoolError, UsageError, did_you_mean
from pool.sizing.fit import gigabytes
from pool.sizing.shape import from_name
from pool.store.folder import StateFolder
from router.http.listener import raise_file_limit
from router.protocol import Sla

STUB_MODEL = "llama-3.3-70b"
MAX_RATE = 10_000
MAX_REQUESTS = 2_000_000  # in an open-loop run; a sample of each is kept
COMPARED = RequestSpec(2048, 128)
# The rate for each replica is about five times what a 70B replica can serve. Both runs together take under a minute.
COMPARED_RATE, COMPARED_S = 4.5, 20.0

Runner = Callable[[Point], Awaitable[Run]]


def bench(options: BenchOptions) -> None:
    options.check()
    raise_file_limit()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[counts]}")
    console = Console(stderr=True)
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bars:
        session = _Bench(options, bars)
        report = uvloop.run(session.run())
    say_report(report, session.runs, options)


class _Bench:
    def __init__(self, options: BenchOptions, bars: Progress) -> None:
        self.runs: list[Run] = []
        self._options = options
        self._bars = bars
        self._replicas = options.replicas or (4 if options.simulate else 2)
        self._traffic, self._points = _traffic(options), _points(options, self._replicas)
        self._sla = Sla()
        shapes = self._traffic.shapes
        if options.trace and not shapes[-1].at and any(not point.users for point in self._points):
            raise UsageError(f"All requests in {options.trace} have one timestamp. Replay it with --concurrency.")
        for point in self._points:
            rate = 0 if point.users else point.rate or len(shapes) / shapes[-1].at
            if rate > MAX_RATE or rate * self._traffic.seconds > MAX_REQUESTS:
                limits = f"{MAX_RATE:,} requests a second and {MAX_REQUESTS:,} in all"
                raise UsageError(f"A run may have {limits}. Set a lower --rate or --seconds.")

    async def run(self) -> Report:
        options = self._options
        if not (options.simulate or options.compare):
            return await self._against_addresses()
        model = options.model or STUB_MODEL
        args, sla = _stub_of(model)
        self._aim(sla)
        timing, limits = setup.hardware(setup.parse_flags(args))
        if options.simulate:
            for side, enforce in bench_pool.SIDES.items() if options.compare else [("", True)]:
                await self._sweep(partial(self._simulate, partial(Engine, timing, limits), side, enforce))
            return self._report(Source.SIMULATED, model)
        async with bench_pool.stub_pool(args, self._replicas, self._sla) as url:
            sides = [partial(self._send, live.Target(url, side), side) for side in bench_pool.SIDES]
            await asyncio.gather(*map(self._sweep, sides))
        self.runs.sort(key=lambda run: run.summary.label.partition(",")[0])
        return self._report(Source.STUB, model)

    async def _against_addresses(self) -> Report:
        options = self._options
        status = None if options.url else _running_pool()
        urls = [status.url] if status else [_url(each) for each in options.url or ()]
        targets = [live.Target(url, options.model, _api_key(options), options.ignore_eos) for url in urls]
        for target in targets:
            await target.prepare()
        own = [it for it in (status.models if status else ()) if targets[0].model in (it.name, *it.aliases)]
        self._aim(Sla(True, own[0].ttft_target_s, own[0].tokens_per_s) if own else Sla())
        for target in targets:
            await self._sweep(partial(self._send, target, target.url if len(targets) > 1 else ""))
        return self._report(
            Source.STUB if any(it.is_stub for it in targets) else Source.MEASURED, targets[0].model or ""
        )

    def _aim(self, sla: Sla) -> None:
        ttft_s, pace = self._options.ttft or sla.ttft_s, self._options.pace
        self._sla = replace(sla, ttft_s=ttft_s, tokens_per_s=sla.tokens_per_s if pace is None else pace)

    async def _sweep(self, run_at: Runner) -> None:
        runs = [await run_at(point) for point in self._points] or await series.search(run_at)
        self.runs += runs

    async def _simulate(self, engine: Callable[[], Engine], side: str, enforce: bool, point: Point) -> Run:
        sla = replace(self._sla, enforce=enforce)
        simulation = Simulation([engine() for _ in range(self._replicas)], sla, seed=self._options.seed)
        return self._judge(side, point, simulation.run(self._traffic.load(point), self._progress(side, point)))

    async def _send(self, target: live.Target, side: str, point: Point) -> Run:
        return self._judge(side, point, await live.run(target, self._traffic.load(point), self._progress(side, point)))

    def _judge(self, side: str, point: Point, samples: list[Sample]) -> Run:
        start, end = WARM_UP_SHARE * self._traffic.seconds, self._traffic.seconds
        return Run(samples, start, summarize(_label(side, point), samples, self._sla, start, end))

    def _progress(self, side: str, point: Point) -> Callable[[list[Sample], float], None]:
        label = printable(_label(side, point))
        bar, said = self._bars.add_task(label, total=1, counts=""), -1

        def show(samples: list[Sample], share: float) -> None:
            nonlocal said
            served = sum(it.status is SampleStatus.SERVED for it in samples)
            refused = sum(it.status is SampleStatus.REFUSED for it in samples)
            counts = f"{len(samples)} sent, {served} served, {refused} refused"
            self._bars.update(bar, completed=share, counts=counts + "; waiting for the rest" * (share == 1))
            if self._bars.disable and int(4 * share) > said:
                said = int(4 * share)
                print(f"{label}: {share:.0%}, {counts}", file=sys.stderr, flush=True)

        return show

    def _report(self, source: Source, model: str) -> Report:
        carried = [run.summary.label for run in self.runs if run.summary.is_carried]
        return Report(
            source=source,
            model=model,
            replicas=self._replicas if self._options.simulate or self._options.compare else None,
            ttft_target_s=self._sla.ttft_s,
            tokens_per_s=self._sla.tokens_per_s,
            highest_carried=carried[-1] if carried and not self._points else None,
            runs=[run.summary for run in self.runs],
        )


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
        return [Point(users) for users in {"throughput": [128], "long-answers": [8, 64]}.get(options.preset, [])]
    if options.concurrency is not None:
        return [Point(int(each)) for each in numbers("--concurrency", options.concurrency, series.MAX_USERS, True)]
    if options.rate is not None:
        return [Point(rate=each) for each in numbers("--rate", options.rate, MAX_RATE, False)]
    return [Point() if options.trace else Point(rate=COMPARED_RATE * replicas) if options.compare else Point(8)]


def _stub_of(model: str) -> tuple[list[str], Sla]:
    """The stub's command line for a model of the catalog, or for any other name, and that model's targets."""
    config = models_file.load(models_file.locate(Locations()))
    if (name := config.owners.get(model)) is None:
        close = did_you_mean(model[:200], config.owners)
        try:
            name, config = model, Config(sla=config.sla, models={model: Model()})
        except ValueError:
            raise UsageError(f"--model {model!r:.80} is not a name. Use one such as qwen-72b-fp8.") from None
        size = gigabytes(from_name(model).weight_bytes)
        say(f"{model} is not in the catalog, so the stub guesses {size} of weights.{close}", aside=True)
    if config.models[name].task != "generate":
        raise UsageError(f"pool bench measures generation, and {model!r} does not generate. Name another --model.")
    args = ["serve", config.source_of(name), *command.arguments(config, name, Backend.STUB)]
    return args, replace(config.sla_of(name).for_router(), enforce=True)


def _running_pool() -> Status:
    try:
        return AdminClient(StateFolder(Locations().state_dir)).status()
    except NotRunningError as error:
        raise PoolError(f"{error}\nOr give --url, or use --simulate or --compare, which need no pool.") from None


def _url(text: str) -> str:
    try:
        return base_url(text.removesuffix("/chat/completions"))
    except ValueError as error:
        raise UsageError(f"--url {text!r:.200}: {error}.") from None


def _api_key(options: BenchOptions) -> str | None:
    key = os.environ.get(options.api_key_env, "").strip() if options.api_key_env else None
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise UsageError(f"--api-key-env names {options.api_key_env}. Set that variable to the key alone.")
    return key
