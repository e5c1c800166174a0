"""Decides when an unwanted replica is held, which means that it keeps running because its model has no other."""

from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica


def must_hold(state: PoolState, replica: Replica) -> bool:
    desired, own = state.desired, replica.desired
    is_faulty = any(map(desired.quarantine_cause, own.gpus))
    if is_faulty or own.id in desired.drain.evicted or own.model not in state.config.models:
        return False
    if any(other.is_ready and other.model == own.model for other in state.replicas.values() if other != replica):
        return False
    successors = [other for other in desired.replicas if other.model == own.model and other.id != own.id]
    if not own.fits_beside(desired.replicas):
        # Another replica waits for this GPU. That wait must end, so a successor must be able to start elsewhere.
        staying = [other.desired for other in state.replicas.values() if other.is_held or other == replica]
        return replica.is_ready and any(successor.fits_beside(staying) for successor in successors)
    if replica.is_held:  # It stays held while its engine restarts, and after its successors are removed.
        return bool(successors or own.gpus)
    return replica.is_ready and bool(successors or (own.gpus and own.model in desired.drain.protected))
