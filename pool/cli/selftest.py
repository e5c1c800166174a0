"""`pool selftest`."""

import sys
from dataclasses import dataclass
from pathlib import Path

import uvloop

from pool.admin.client import AdminClient
from pool.cli.inventory import problem_lines
from pool.cli.operations import run_operation
from pool.cli.output import Narrator, say, say_json, say_table
from pool.cli.start import read_catalog
from pool.config.locations import Locations
from pool.config.schema import Config
from pool.control import resolver
from pool.control.operations import messages
from pool.domain.backend import Backend
from pool.domain.catalog import Catalog
from pool.errors import PoolError, UsageError
from pool.node.hardware.detection import detect, no_gpu_advice
from pool.node.preflight.report import Level
from pool.node.weights import hub
from pool.scheduling.layout import Layout
from pool.selftest import report
from pool.selftest.pool_checks import unservable
from pool.selftest.report import Reported
from pool.selftest.results import Check, Results
from pool.selftest.run import SelfTest
from pool.store.folder import StateFolder
from router.http.listener import raise_file_limit


@dataclass(frozen=True)
class Options:
    models: list[str]
    seconds: float
    report: Path | None
    is_agreed: bool
    as_json: bool

    def __post_init__(self) -> None:
        if self.report and (self.report.is_dir() or not self.report.parent.is_dir()):
            raise UsageError(f"--report cannot write {self.report}. Name a file in a folder that exists.")


def selftest(locations: Locations, options: Options) -> None:
    folder = StateFolder(locations.state_dir)
    try:
        AdminClient(folder).status()
    except PoolError as error:
        if not (options.report or options.as_json):
            raise
        results, reported = _without_pool(locations, Check("pool", Level.FAILED, str(error)), options)
    else:
        results, reported = _test(folder, options)
    (say_json if options.as_json else _say_results)(results)
    if path := options.report:
        try:
            path.write_bytes(report.compose(results, reported, folder, locations.sysfs))
        except OSError as error:
            raise PoolError(f"Cannot write {path}: {error.strerror}. Name another file with --report.") from None
        say(f"The report is in {path}.", aside=True)
    if not results.passed:
        failed = [check.name for check in results.checks if check.result is Level.FAILED]
        raise PoolError(f"The self-test failed at {', '.join(failed)}.")


def _test(folder: StateFolder, options: Options) -> tuple[Results, Reported]:
    admin, narrator = AdminClient(folder), Narrator(aside=options.as_json)
    test = SelfTest(admin, options.models, options.seconds, narrator.tell)
    for line in test.describe_load():
        narrator.tell("", line)
    if test.status.recent_requests and not options.is_agreed:
        _ask_first(test.status.recent_requests)
    preflight = run_operation(folder, messages.Check(), options.as_json).report
    assert preflight
    raise_file_limit()
    results = uvloop.run(test.run(preflight))
    versions = [replica.vllm_version for replica in test.status.replicas]
    try:
        setup = admin.selftest_setup()  # `pool apply` may have brought other secrets meanwhile.
    except PoolError:
        return results, Reported(test.config, versions, test.status, preflight)
    return results, Reported(Config.model_validate(setup.config), versions, test.status, preflight, setup.current_logs)


def _without_pool(locations: Locations, absence: Check, options: Options) -> tuple[Results, Reported]:
    """A report is wanted most when the pool does not start, so this repeats the first checks of `pool up`."""
    checks, reported = [absence], Reported(Config())
    if options.report:
        hub.keep_quiet()
        try:
            catalog = read_catalog(locations, {}, Backend.GPU)
        except PoolError as error:
            checks.append(Check("catalog", Level.FAILED, "it cannot be used", quoted=str(error)))
        else:
            checks += _obstacles(catalog, locations.sysfs)
            reported = Reported(catalog.config, [build.version for build in catalog.builds.values()])
    return Results.of(checks, simulated=False), reported


def _obstacles(catalog: Catalog, sysfs: Path) -> list[Check]:
    gpus = detect(sysfs).gpus()
    if not (usable := [gpu for gpu in gpus if gpu.usable]):
        return [Check("GPUs", Level.FAILED, " ".join(problem_lines(gpus) or no_gpu_advice(sysfs).splitlines()))]
    try:
        resolver.assign(catalog, Layout(usable), (), ())
    except PoolError as error:
        return [Check("vLLM", Level.FAILED, " ".join(str(error).splitlines()))]
    failures = sorted({build.failure for build in catalog.builds.values() if build.failure})
    checks = [Check("vLLM", Level.WARNING, failure) for failure in failures]
    return checks + [unservable(name, reason, catalog.config) for name, reason in catalog.unservable.items()]


def _ask_first(requests: int) -> None:
    say(f"The pool has had traffic in the last 5 minutes (requests: {requests:,}).", aside=True)
    say("During the test, its callers will be slowed, and some refused. Go on? [y/N]", aside=True)
    if (sys.stdin.readline() if sys.stdin else "").strip().lower() not in ("y", "yes"):
        raise PoolError("Nothing was sent. To test the pool despite its traffic, add --yes.")


def _say_results(results: Results) -> None:
    say()
    rows = [(it.name, it.result, it.detail + f" ({it.quoted})" * bool(it.quoted)) for it in results.checks]
    say_table(("CHECK", "RESULT", ""), rows)
    if cures := [f"{it.name}: {it.cure}." for it in results.checks if it.cure and it.result is not Level.PASSED]:
        say("\n".join(["", *cures]))
    counts = (f"{count} {level}" for level in Level if (count := sum(it.result is level for it in results.checks)))
    basis = "simulated, as the engines are stubs" if results.simulated else "measured, unless they say otherwise"
    say(f"\nChecks: {', '.join(counts)}. The figures are {basis}.")
