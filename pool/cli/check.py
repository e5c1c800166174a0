"""`pool check`."""

import asyncio
import contextlib
from functools import partial

from msgspec.structs import replace

from pool.admin.client import NotRunningError
from pool.cli.check_report import say_report
from pool.cli.hosts import HostOptions
from pool.cli.operations import run_operation
from pool.cli.output import Narrator, say, say_json
from pool.config import models_file
from pool.config.locations import Locations
from pool.control.operations.messages import Check
from pool.domain.kv_tiers import KvTiers
from pool.errors import PoolError
from pool.node import host_budget
from pool.node.hardware.detection import no_gpu_advice
from pool.node.kv_files import KvFiles
from pool.node.preflight import storage
from pool.node.preflight.checks import Preflight, runner_for
from pool.node.preflight.evidence import Evidence
from pool.node.preflight.report import Finding, Level, Report
from pool.scheduling.layout import Layout
from pool.scheduling.placement import place
from pool.store.desired_state import StateFile
from pool.store.folder import StateFolder


def check(locations: Locations, options: HostOptions, as_json: bool) -> None:
    state = StateFolder(locations.state_dir)
    report = None if options.stub or options.cpu else _by_running_pool(state, as_json)
    report = report or _without_pool(locations, options, state, as_json)
    if as_json:
        say_json(report)
    else:
        say_report(report)
    if not report.ok:
        raise PoolError("A check failed. The report gives the cause and the fix.")


def _by_running_pool(state: StateFolder, as_json: bool) -> Report | None:
    """Asks the running pool, which knows which GPUs are free to test and how the others did before they served."""
    with contextlib.suppress(NotRunningError):
        if (report := run_operation(state, Check(), as_json).report) and report.gpus:
            return report
    return None


def _without_pool(locations: Locations, options: HostOptions, state: StateFolder, as_json: bool) -> Report:
    path = models_file.locate(locations)
    config, host = models_file.load(path), options.host(locations.sysfs)
    if not (gpus := host.gpus()):
        raise PoolError(no_gpu_advice(locations.sysfs))
    if selection := host.describe_selection():
        say(selection, aside=as_json)
    on_progress = partial(Narrator(aside=as_json).tell, "preflight")
    preflight = Preflight(host, runner_for(host, config, log=None), config, Evidence(), on_progress)
    asyncio.run(preflight.examine(gpus))
    stored = StateFile(state.desired_state).load()
    report = preflight.report({gpu: quarantine.cause for gpu, quarantine in stored.quarantined.items()})
    usable = {gpu.id for gpu in report.gpus if gpu.usable}
    layout = Layout([gpu for gpu in gpus if gpu.id in usable])
    placed = place(config.managed, layout, (*stored.reserved, *stored.replicas))
    claims = [(it.model, KvTiers.of(config.models[it.model])) for it in placed]
    problems = [] if options.stub else host_budget.measure([config], KvFiles(state)).problems(claims)
    tiers = [Finding("kv_tiers", Level.WARNING, problem) for problem in problems]
    return replace(report, host=report.host + tiers, storage=storage.examine(config, path.parent))
