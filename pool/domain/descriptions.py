"""Words the state of a GPU or a replica for operators. No decision depends on these texts."""

from pool.domain.adapter import catalog_name
from pool.domain.deployment import Health, Served
from pool.domain.desired import Availability
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica, State
from pool.domain.status import GpuState
from pool.domain.vllm_versions import warnings_about
from router.protocol import Circuit, Software

_GPU_STATES = {
    State.READY: GpuState.READY,
    State.UNRESPONSIVE: GpuState.CHECKING,
    State.DRAINING: GpuState.DRAINING,
    State.STOPPING: GpuState.DRAINING,
}
_MOST_TELLING = [GpuState.CHECKING, GpuState.STARTING, GpuState.DRAINING, GpuState.READY]  # For a shared GPU.
_WHY_FREE = {Availability.NEW: "it is new", Availability.REMOVED: "it was removed"}


def describe_gpu(state: PoolState, gpu: Gpu) -> tuple[GpuState, str]:
    """Returns the state and the detail that `pool status` shows for a GPU."""
    if gpu.id in state.under_test:
        return GpuState.CHECKING, "being tested"
    if replicas := state.replicas_on(gpu.id):
        if replicas[0].desired.spec.share == 1:
            return _gpu_state(replicas[0]), describe_replica(replicas[0])
        details = (f"{it.model}: {text}" for it in replicas if (text := describe_replica(it)))
        return min(map(_gpu_state, replicas), key=_MOST_TELLING.index), "; ".join(details)
    if state.desired.on_gpu(gpu.id):
        return GpuState.STARTING, ""
    if cause := "; ".join(gpu.problems) or state.desired.quarantine_cause(gpu.id):
        return GpuState.QUARANTINED, cause
    why = _WHY_FREE.get(state.desired.availability(gpu.id))
    return GpuState.FREE, f"{why}; `pool add-gpu {gpu.id}` puts it to work" if why else ""


def describe_replica(replica: Replica) -> str:
    """Returns what a replica is doing, or "" if it simply serves."""
    doing = _describe_state(replica)
    return f"{replica.crash}, and is starting again: {doing}" if replica.crash and not replica.is_leaving else doing


def _describe_state(replica: Replica) -> str:
    failure = _describe_failure(replica) if replica.is_failing else ""
    if replica.desired.endpoint and not (replica.is_ready or replica.is_leaving):
        problem = replica.monitor.problem if replica.monitor else ""
        wrong_answers = replica.backoff.error_lines if replica.is_failing else ""
        return problem or wrong_answers or ("it sends no tokens" if replica.state is State.UNRESPONSIVE else "")
    match replica.state:
        case State.PENDING | State.BACKOFF:
            return "; ".join(filter(None, (replica.waiting_for, failure)))
        case State.LOADING if replica.adapters.pending:
            return "loading its adapters"
        case State.LOADING if replica.health is not Health.LOADING:
            return failure or "checking its answers"
        case State.LOADING if replica.instance and replica.deployment:
            stage = replica.deployment.stage
            return failure if failure and stage == "loading" else stage
        case State.LOADING:
            return failure or "waiting for Ray"
        case State.READY if replica.circuit is not Circuit.CLOSED:
            return _describe_circuit(replica)
        case State.READY if failures := replica.adapters.failures:
            return f"it could not load {', '.join(map(catalog_name, failures)):.200}"
        case State.READY:
            return "it is no longer wanted, but serves until another replica is ready" if replica.is_held else ""
        case State.UNRESPONSIVE:
            return (
                "the engine does not answer; it may be compiling a kernel, so it is restarted only after hang_timeout_s"
            )
        case State.DRAINING:
            return f"draining: {replica.in_flight} in flight"
    return str(replica.state)


def vllm_warnings(spec: EngineSpec, served: Served | None = None) -> list[str]:
    """Returns what a model does without because of its vLLM's version. A running engine's own word counts most."""
    version = (served and served.vllm_version) or spec.vllm_version
    is_vllm = version or (served and served.software is Software.VLLM)
    caches_prefixes = spec.flag("--no-enable-prefix-caching") is None
    return [*(warnings_about(version, caches_prefixes) if is_vllm and spec.task == "generate" else ()), *spec.left_out]


def model_warnings(state: PoolState, model: str) -> tuple[str, ...]:
    replicas = (replica for replica in state.replicas.values() if replica.model == model)
    found = (vllm_warnings(it.desired.spec, it.monitor.served if it.monitor else None) for it in replicas)
    return tuple(dict.fromkeys(warning for each in found for warning in each))


def _gpu_state(replica: Replica) -> GpuState:
    if replica.is_ready and replica.circuit is Circuit.OPEN:
        return GpuState.CHECKING
    return _GPU_STATES.get(replica.state, GpuState.STARTING)


def _describe_circuit(replica: Replica) -> str:
    cause = (replica.monitor and replica.monitor.bad_answer) or (replica.load and replica.load.last_fault)
    if replica.circuit is Circuit.HALF_OPEN:
        return f"circuit half open: {cause}; the next request is a trial"
    return f"circuit open: {cause}; it gets requests only if no other replica can"


def _describe_failure(replica: Replica) -> str:
    backoff, log = replica.backoff, replica.desired.log_name
    what = "crashed soon after its start" if backoff.had_served else "failed to start"
    return f"{what}, next try after {backoff.delay_s:.0f} s (`pool logs {log}`): {backoff.error_lines}"
