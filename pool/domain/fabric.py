"""What preflight has found out about the fabric: which GPUs must not be in one group."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Fabric:
    failed: frozenset[frozenset[str]] = frozenset()  # Each set of GPUs failed a peer copy or an all-reduce together.

    def has_fault(self, gpus: Collection[str]) -> bool:
        """Returns whether some of these GPUs have failed a test together. Untested GPUs have no known fault."""
        return len(gpus) > 1 and any(failed.issubset(gpus) for failed in self.failed)
