"""Chooses how many router workers a pool runs."""

import math

from pool.domain.backend import Backend
from pool.domain.desired import DesiredState

REPLICAS_PER_WORKER = 4  # A worker relays the tokens of this many GPUs with time to spare.
CORES_PER_WORKER = 4  # The engines need most of the host's cores.


def wanted_workers(desired: DesiredState, cores: int) -> int:
    """Stub and CPU engines do not count, because they use up the host's cores long before they fill a worker."""
    gpus = len(desired.admitted) if desired.catalog.backend is Backend.GPU and desired.catalog.config.managed else 0
    replicas = gpus + sum(replica.endpoint is not None for replica in desired.replicas)
    by_default = max(min(math.ceil(replicas / REPLICAS_PER_WORKER), cores // CORES_PER_WORKER), 1)
    return desired.catalog.config.pool.router_workers or by_default
