"""One replica's tiers: the flag that asks vLLM for them, and what they hold.

vLLM writes every prompt through to all tiers, so they hold as much as the largest does, not their sum.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pool.config.schema import Model
from pool.sizing.shape import Shape
from router.protocol import KvTier

FLAG = "--kv-transfer-config"
CHUNK_BLOCKS = 16  # in one file. vLLM's default of one would make millions of files
# Assumed for each replica. The stub keeps to them, and the router starts from them.
MEMORY_BYTES_PER_S = 25e9
DISK_BYTES_PER_S = 5e9


@dataclass(frozen=True)
class KvTiers:
    memory_bytes: int
    disk_bytes: int = 0
    disk_path: Path | None = None

    @classmethod
    def of(cls, model: Model) -> "KvTiers | None":
        if (table := model.kv_tiers) is None:
            return None
        path = Path(table.disk_path) if table.disk_path else None
        return cls(round(table.memory_gb * 1e9), round(table.disk_gb * 1e9), path)

    def arguments(self, name: str) -> list[str]:
        """vLLM calls its shared memory after `name`, and so does the pool its folder."""
        extra: dict[str, Any] = {
            "spec_name": "TieringOffloadingSpec",
            "cpu_bytes_to_use": self.memory_bytes,
            "blocks_per_chunk": CHUNK_BLOCKS,
        }
        if self.disk_path:
            extra["secondary_tiers"] = [{"type": "fs", "root_dir": str(self.disk_path / name)}]
            extra["pool_disk_bytes"] = self.disk_bytes  # for the stub: vLLM has no such limit, and ignores it
        config = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "engine_id": name,
            "kv_load_failure_policy": "recompute",  # the default fails the request
            "kv_connector_extra_config": extra,
        }
        return [FLAG, json.dumps(config, separators=(",", ":"))]

    @classmethod
    def parse(cls, value: str) -> "KvTiers":
        """The sizes in the flag's value."""
        extra = json.loads(value).get("kv_connector_extra_config", {})
        return cls(int(extra.get("cpu_bytes_to_use", 0)), int(extra.get("pool_disk_bytes", 0)))

    def exceeds(self, other: "KvTiers | None") -> bool:
        return not other or self.memory_bytes > other.memory_bytes or self.disk_bytes > other.disk_bytes

    def in_tokens(self, shape: Shape) -> tuple[KvTier, ...]:
        """Layers with a sliding window count in full, since a tier keeps their old blocks too."""
        each = shape.layers * shape.kv_values * shape.kv_value_bytes
        sizes = (self.memory_bytes, MEMORY_BYTES_PER_S), (self.disk_bytes, DISK_BYTES_PER_S)
        return tuple(KvTier(size // each, each / speed) for size, speed in sizes if size and each)
