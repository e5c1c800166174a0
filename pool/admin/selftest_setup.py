"""What `pool selftest` must know of a running pool. It holds secrets, so it must never be served without a login."""

from typing import Any

from msgspec import Struct

from pool.domain.deployment import Served
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica
from pool.sizing.shape import Shape


class Engine(Struct, frozen=True):
    """A ready engine that the pool runs itself."""

    model: str
    label: str
    address: str
    served: Served
    arguments: list[str]
    shape: Shape
    gpu_name: str
    memory_bytes: int | None


class Setup(Struct, frozen=True):
    key: str  # The router takes this key for every model, and keeps no record of its requests.
    config: dict[str, Any]
    engines: list[Engine]
    unservable: dict[str, str]
    current_logs: list[str]  # The logs whose last start of an engine was made with `config`.


def setup_of(state: PoolState, key: str) -> Setup:
    engines = [_engine(state, replica) for replica in state.serving() if replica.desired.gpus]
    catalog = state.desired.catalog
    started = (it.desired for it in state.replicas.values() if it.instance or it.is_failing)
    current_logs = [desired.log_name for desired in started if catalog.is_current(desired.spec)]
    return Setup(key, state.config.model_dump(exclude_unset=True), engines, catalog.unservable, current_logs)


def _engine(state: PoolState, replica: Replica) -> Engine:
    assert replica.instance and replica.monitor
    spec, gpus = replica.desired.spec, [state.gpus[gpu] for gpu in replica.desired.gpus]
    gpu = min(gpus, key=lambda gpu: gpu.memory_bytes or 0)
    where = replica.model, replica.desired.label, replica.instance.address
    return Engine(
        *where, replica.monitor.served, spec.arguments_on(gpu), spec.weights.shape, gpu.name, gpu.memory_bytes
    )
