"""`pool status` and `pool down`."""

import os
import signal
import time

from pool.admin.client import AdminClient, NotRunningError, OlderPoolError
from pool.cli.output import say, say_json, say_table
from pool.domain.status import GpuStatus, ModelStatus, Status, UrlStatus
from pool.domain.verdict import Severity
from pool.errors import PoolError
from pool.node.child import is_running
from pool.store.folder import StateFolder
from router.protocol import Circuit

POLL_S = 0.2

_LEADS = {Severity.CRITICAL: "ERROR: ", Severity.WARNING: "Warning: "}


def show_status(state: StateFolder, wait_s: float | None, as_json: bool) -> None:
    status = AdminClient(state).status() if wait_s is None else _when_ready(state, wait_s)
    if as_json:
        say_json(status)
    else:
        _say_status(status)
    if wait_s is not None and not status.ready:
        raise PoolError(f"The pool was not ready after {wait_s:g} s. The status says what it waits for.")


def stop_pool(state: StateFolder, as_json: bool) -> None:
    try:
        pid = AdminClient(state).stop().pid
    except OlderPoolError as older:
        os.kill(pid := older.pid, signal.SIGTERM)
    except NotRunningError:
        pid = None
    while pid and is_running(pid):
        time.sleep(POLL_S / 4)
    if as_json:
        say_json({"was_running": pid is not None})
    else:
        say("The pool has stopped." if pid else f"No pool is running from {state.path}.")


def gpus_by_warning(gpus: list[GpuStatus]) -> dict[str, str]:
    """Lists the GPUs that each warning concerns, so that a warning about thirty GPUs is printed once."""
    warnings = dict.fromkeys(warning for gpu in gpus for warning in gpu.warnings)
    return {each: ", ".join(f"#{gpu.index}" for gpu in gpus if each in gpu.warnings) for each in warnings}


def _when_ready(state: StateFolder, wait_s: float) -> Status:
    deadline = time.monotonic() + wait_s
    while True:
        try:
            status = AdminClient(state).status()
            if status.ready or time.monotonic() >= deadline:
                return status
        except NotRunningError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(POLL_S)


def _say_status(status: Status) -> None:
    stub = " The engines are stubs, so its figures are simulated." if status.backend == "stub" else ""
    say(f"{status.verdict.headline}.")
    for concern in status.verdict.concerns:
        say(f"{_LEADS.get(concern.condition.severity, '')}{concern}")
    say(f"\nThe pool at {status.url}/v1 is {status.readiness}.{stub}")
    if status.gpus:
        say()
        rows = [(gpu.index, gpu.id, gpu.use or None, gpu.state, gpu.conversations, gpu.detail) for gpu in status.gpus]
        say_table(("#", "GPU", "MODEL", "STATE", "CONVERSATIONS", ""), rows)
        for warning, names in gpus_by_warning(status.gpus).items():
            say(f"Warning for {names}: {warning}.")
    if status.urls:
        say()
        urls = [(it.url, it.model, _url_state(it), it.conversations, it.detail) for it in status.urls]
        say_table(("URL", "MODEL", "STATE", "CONVERSATIONS", ""), urls)
    say()
    present, totals = ("READY", "IN FLIGHT", "WAITING", "CONVERSATIONS"), ("ADMITTED", "REFUSED", "FLEX", "LATE")
    say_table(("MODEL", *present, *totals, "TTFT P99", "WITH FLEX", ""), map(_model_row, status.models))
    say("The counts are since the pool started, and the times are of the last 5 minutes.")
    for warning in status.model_warnings:
        say(warning)
    if (batches := status.batches).unfinished:
        running = sum(model.batch_lines for model in status.models)
        say(f"\nUnfinished batches: {batches.unfinished:,}. Lines left: {batches.lines_left:,}, running: {running:,}.")
    if status.lost_records:
        say(f"\nThese figures leave out {status.lost_records} requests, whose records were lost.")


def _model_row(model: ModelStatus) -> tuple[object, ...]:
    ttfts = [None if each is None else f"{each:.2f} s" for each in (model.ttft_p99_s, model.ttft_p99_all_s)]
    estimated = f"{model.ttft_estimated_share:.0%} of these TTFTs are estimates" if model.ttft_estimated_share else ""
    tools = "tools are off; to turn them on, add --tool-call-parser to vllm_args" if model.tools is False else ""
    note = "; ".join(filter(None, (model.footprint, model.detail, "" if model.base else tools, estimated)))
    present = model.ready_replicas, model.in_flight, model.waiting, model.conversations
    return model.name, *present, model.admitted, model.refused, model.flex, model.late, *ttfts, note


def _url_state(engine: UrlStatus) -> str:
    return "ready" if engine.ready else "failing" if engine.circuit is Circuit.OPEN else "down"
