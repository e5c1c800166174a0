"""Judges one replica: whether it is out of service because something failed, and where to look."""

from pool.admin.judging import cures
from pool.domain.descriptions import describe_replica
from pool.domain.replica import Replica, State
from pool.domain.verdict import Concern, Condition
from pool.node.weights.downloader import Downloader
from router.protocol import Circuit


def concern_about(replica: Replica, downloader: Downloader) -> Concern | None:
    """Returns None for a replica that serves well, or that is merely starting."""
    desired = replica.desired
    lacks_weights = bool(replica.state is State.PENDING and desired.gpus and downloader.failure(desired.spec.weights))
    if not (is_down := lacks_weights or _has_failed(replica)) and replica.circuit is Circuit.CLOSED:
        return None
    return Concern(
        Condition.ENGINE_DOWN if is_down else Condition.CIRCUIT_OPEN,
        f"the replica at {desired.location}: {describe_replica(replica)}",
        cures.FOR_DOWNLOAD if lacks_weights else cures.for_engine(replica),
        replica.model,
        desired.label,
        next(iter(desired.gpus), None),
    )


def silence_s(replica: Replica) -> float:
    """Returns how long the replica's open requests have had no output."""
    return replica.load.silent_s if replica.load and replica.in_flight else 0


def _has_failed(replica: Replica) -> bool:
    if replica.state is State.UNRESPONSIVE:
        return True
    if replica.desired.endpoint:
        return replica.has_been_checked and not replica.is_ready
    return replica.is_failing or replica.crash is not None
