"""One replica's KV cache offload tiers (memory and disk): their sizes, and the vLLM flag that sets them up.

vLLM writes every prompt to all tiers, so their total capacity is that of the largest tier, not the sum.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pool.sizing.shape import Shape
from router.protocol import KvTier

if TYPE_CHECKING:  # The stub engine needs this module, and the schema would take a third of its time to start.
    from pool.config.schema import Model

FLAG = "--kv-transfer-config"
CHUNK_BLOCKS = 16  # KV blocks per file; vLLM's default of one would create millions of files
# Assumed read speeds for one replica. The stub simulates them, and the router uses them as first estimates.
MEMORY_BYTES_PER_S = 25e9
DISK_BYTES_PER_S = 5e9


@dataclass(frozen=True)
class KvTiers:
    memory_bytes: int
    disk_bytes: int = 0
    disk_path: Path | None = None

    @classmethod
    def of(cls, model: "Model") -> "KvTiers | None":
        if (table := model.kv_tiers) is None:
            return None
        path = Path(table.disk_path) if table.disk_path else None
        return cls(round(table.memory_gb * 1e9), round(table.disk_gb * 1e9), path)

    def arguments(self, name: str) -> list[str]:
        """Returns the vLLM arguments for these tiers. `name` names the shared memory file and the disk folder."""
        extra: dict[str, Any] = {
            "spec_name": "TieringOffloadingSpec",
            "cpu_bytes_to_use": self.memory_bytes,
            "blocks_per_chunk": CHUNK_BLOCKS,
        }
        if self.disk_path:
            extra["secondary_tiers"] = [{"type": "fs", "root_dir": str(self.disk_path / name)}]
            extra["pool_disk_bytes"] = self.disk_bytes  # only the stub reads this; vLLM has no disk limit
        config = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "engine_id": name,
            "kv_load_failure_policy": "recompute",  # by default, a failed load fails the request
            "kv_connector_extra_config": extra,
        }
        return [FLAG, json.dumps(config, separators=(",", ":"))]

    @classmethod
    def parse(cls, value: str) -> "KvTiers":
        """Reads the tier sizes back from a value of --kv-transfer-config."""
        extra = json.loads(value).get("kv_connector_extra_config", {})
        return cls(int(extra.get("cpu_bytes_to_use", 0)), int(extra.get("pool_disk_bytes", 0)))

    def exceeds(self, other: "KvTiers | None") -> bool:
        return not other or self.memory_bytes > other.memory_bytes or self.disk_bytes > other.disk_bytes

    def in_tokens(self, shape: Shape) -> tuple[KvTier, ...]:
        """Returns each tier's size in tokens, and its read time for one token.

        Tiers keep old blocks, so sliding-window layers count fully.
        """
        each = shape.kv_bytes(1)
        sizes = (self.memory_bytes, MEMORY_BYTES_PER_S), (self.disk_bytes, DISK_BYTES_PER_S)
        return tuple(KvTier(size // each, each / speed) for size, speed in sizes if size and each)
