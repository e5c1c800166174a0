"""`pool selftest`."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path

import uvloop

from pool.admin.client import AdminClient
from pool.cli.operations import run_operation
from pool.cli.output import Narrator, say, say_json, say_table
from pool.config import models_file
from pool.config.locations import Locations
from pool.config.schema import Config
from pool.control.operations import messages
from pool.domain.status import Status
from pool.errors import PoolError, UsageError
from pool.node.preflight.report import Level, Report
from pool.selftest import report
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
        if math.isnan(self.seconds):
            raise UsageError("--seconds takes a number.")
        if self.report and (self.report.is_dir() or not self.report.parent.is_dir()):
            raise UsageError(f"--report cannot write {self.report}. Name a file in a folder that exists.")


def selftest(locations: Locations, options: Options) -> None:
    folder, narrator = StateFolder(locations.state_dir), Narrator(aside=options.as_json)
    try:
        (admin := AdminClient(folder)).status()
    except PoolError as error:  # A report is wanted most when the pool does not even start.
        results = Results.of([Check("pool", Level.FAILED, str(error))], simulated=False)
        if options.report:
            _write_report(results, _config_on_disk(locations), None, None, locations, options)
        if options.as_json:
            say_json(results)
        raise
    test = SelfTest(admin, options.models, options.seconds, narrator.tell)
    for line in test.describe_load():
        narrator.tell("", line)
    if test.status.recent_requests and not options.is_agreed:
        _ask_first(test.status.recent_requests)
    preflight = run_operation(folder, messages.Check(), options.as_json).report
    assert preflight
    raise_file_limit()
    results = uvloop.run(test.run(preflight))
    (say_json if options.as_json else _say_results)(results)
    _write_report(results, test.config, test.status, preflight, locations, options)
    if not results.passed:
        failed = [check.name for check in results.checks if check.result is Level.FAILED]
        raise PoolError(f"The self-test failed at {', '.join(failed)}.")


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


def _write_report(
    results: Results,
    config: Config,
    status: Status | None,
    preflight: Report | None,
    locations: Locations,
    options: Options,
) -> None:
    if path := options.report:
        try:
            folder = StateFolder(locations.state_dir)
            path.write_bytes(report.compose(results, config, status, preflight, folder, locations.sysfs))
        except OSError as error:
            raise PoolError(f"Cannot write {path}: {error.strerror}. Name another file with --report.") from None
        say(f"The report is in {path}.", aside=True)


def _config_on_disk(locations: Locations) -> Config:
    try:
        return models_file.load(models_file.locate(locations))
    except PoolError as error:
        raise PoolError(
            f"No pool answers, and without its catalog a report could give away secrets.\n{error}"
        ) from None
