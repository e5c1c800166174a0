"""pool check"""

import asyncio
import contextlib
from functools import partial

from msgspec.structs import replace

from pool.admin import client
from pool.cli.check_report import say_report
from pool.cli.hosts import HostOptions
from pool.cli.operations import carry_out
from pool.cli.output import Narrator, say_json
from pool.config import models_file
from pool.config.schema import Locations
from pool.control.operations.messages import Check, Checked
from pool.domain.kv_tiers import KvTiers
from pool.errors import PoolError
from pool.node import host_budget
from pool.node.hardware.detection import no_gpu_advice
from pool.node.kv_files import KvFiles
from pool.node.preflight import storage
from pool.node.preflight.checks import Preflight, runner_for
from pool.node.preflight.evidence import Evidence
from pool.node.preflight.report import Finding, Level, Report
from pool.scheduling.placement import place
from pool.store import target
from pool.store.folder import StateFolder


def check(locations: Locations, cards: HostOptions, as_json: bool) -> None:
    state = StateFolder(locations.state_dir)
    report = None if cards.stub or cards.cpu else _by_running_pool(state, as_json)
    report = report or _by_ourselves(locations, cards, state, as_json)
    if as_json:
        say_json(report)
    else:
        say_report(report)
    if not report.ok:
        raise PoolError("A check failed. The report gives the cause and the cure.")


def _by_running_pool(state: StateFolder, as_json: bool) -> Report | None:
    """It knows which cards are free to test, and how the others did before they served."""
    with contextlib.suppress(client.NotRunningError):
        reply = carry_out(state, Check(), as_json)
        if isinstance(reply, Checked) and reply.report.gpus:
            return reply.report
    return None


def _by_ourselves(locations: Locations, cards: HostOptions, state: StateFolder, as_json: bool) -> Report:
    path = models_file.locate(locations)
    config, host = models_file.load(path), cards.host(locations.sysfs)
    if not (gpus := host.gpus()):
        raise PoolError(no_gpu_advice(locations.sysfs))
    say = partial(Narrator(aside=as_json).tell, "preflight")
    preflight = Preflight(host, runner_for(host, config, log=None), config, Evidence(), say)
    asyncio.run(preflight.examine(gpus))
    stored = target.load(state.target)
    report = preflight.report(stored.quarantined)
    placed = place(config.managed, [card.id for card in report.gpus if card.usable], stored.assignments)
    claims = [(name, KvTiers.of(config.models[name])) for name in placed.values()]
    problems = [] if cards.stub else host_budget.measure([config], KvFiles(state)).problems(claims)
    tiers = [Finding("kv_tiers", Level.WARNING, problem) for problem in problems]
    return replace(report, host=report.host + tiers, storage=storage.examine(config, path.parent))
