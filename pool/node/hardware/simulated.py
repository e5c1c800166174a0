"""Simulated GPUs and CPU slots, for hosts without GPUs."""

import os
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

import psutil

from pool.domain.gpu import MI350P_MEMORY_BYTES, Errors, Gpu, Hop, Sensors, Variables, Vitals
from pool.engines.stub.faults import VARIABLE, EngineFault
from pool.errors import UsageError
from pool.node.hardware import amd
from pool.node.hardware.host import Host

MAX_GPUS = 64

_IDLE_BYTES = 300 << 20
_ENGINE_BYTES = MI350P_MEMORY_BYTES * 9 // 10  # an engine allocates its memory at startup, whatever its load


class Fault(StrEnum):
    NARROW_LINK = "narrow-link"
    ECC_ERRORS = "ecc-errors"
    WRONG_PRODUCT = "wrong-product"
    CORRUPT_COPIES = "corrupt-copies"
    HANGING_COLLECTIVE = "hanging-collective"


PLANTABLE = (*Fault, *EngineFault)


class Plant(NamedTuple):
    """A fault injected with --plant. It appears in every test that involves all of `gpu_ids`."""

    gpu_ids: frozenset[str]
    fault: Fault | EngineFault
    after_s: int = 0  # The fault appears this long after the pool has started, or for an engine's fault, the engine.

    @classmethod
    def parse(cls, text: str) -> "Plant":
        index_list, _, name = text.lower().replace("_", "-").replace(" ", "").partition("=")
        name, after_s = (found[1], int(found[2])) if (found := re.fullmatch(r"(.*)@([0-9]{1,6})", name)) else (name, 0)
        indices = [index for index in range(MAX_GPUS) if str(index) in index_list.split(",")]
        is_fabric_fault = name in (Fault.CORRUPT_COPIES, Fault.HANGING_COLLECTIVE)
        given, most = index_list.count(",") + 1, 2 if is_fabric_fault else 1
        if name not in PLANTABLE or len(indices) != given or given > most:
            raise UsageError(
                f"--plant {text!r} is not a fault. Use INDEX=FAULT, with an index below {MAX_GPUS} and one of "
                f"{', '.join(PLANTABLE)}. A fault of the fabric also takes a pair, as in 0,1=corrupt-copies. "
                "With @SECONDS after it, a fault appears only then."
            )
        return cls(frozenset(map(_stub_id, indices)), PLANTABLE[PLANTABLE.index(name)], after_s)


class StubHost(Host):
    """A host of simulated MI350Ps that alternate between two sockets. `pool add-gpu` can plug more in."""

    def __init__(self, count: int, plants: Collection[Plant] = ()) -> None:
        self.count = self.first_count = count
        self._plants = plants
        self._started_at = time.monotonic()

    def gpus(self) -> list[Gpu]:
        gpus = map(_stub_gpu, range(self.count))
        return [replace(gpu, env=self.visible([gpu])) for gpu in gpus]

    def plug_in_stubs(self, growth: tuple[int, int] | None) -> bool:
        """The same `--stub N` is the same host, so it still has the GPUs that were added to it."""
        grown = growth[1] if growth and growth[0] == self.first_count else None
        self.count = grown or self.first_count
        return grown is not None

    def visible(self, gpus: Sequence[Gpu]) -> Variables:
        ids = [gpu.id for gpu in gpus]
        plants = (it for it in self._plants if isinstance(it.fault, EngineFault) and it.gpu_ids.issubset(ids))
        faults = ",".join(f"{it.fault}@{it.after_s}" for it in plants)
        return amd.pinning(ids) | ({VARIABLE: faults} if faults else {})

    def has(self, fault: Fault, gpus: Sequence[Gpu]) -> bool:
        present = (it for it in self._plants if time.monotonic() >= self._started_at + it.after_s)
        return any(it.fault is fault and it.gpu_ids <= {gpu.id for gpu in gpus} for it in present)

    def vitals(self, gpu: Gpu) -> Vitals:
        def hop(address: str, width: int) -> Hop:
            return Hop(address, width, 16, 32.0, 32.0, Errors(0, 0), redirects=False)

        lanes = 4 if self.has(Fault.NARROW_LINK, [gpu]) else 16
        path = hop(f"0000:{0x80 * (gpu.numa_node or 0):02x}:01.1", 16), hop(gpu.pci_address or "", lanes)
        return Vitals(path, Errors(0, 3 * self.has(Fault.ECC_ERRORS, [gpu])), _IDLE_BYTES, "passthrough")

    def sensors(self, gpu: Gpu, busy: float = 0) -> Sensors:
        load = min(max(busy, 0.0), 1.0)
        readings = Sensors(_ENGINE_BYTES if load else _IDLE_BYTES, load, 38 + 40 * load, 110 + 490 * load)
        return readings.with_errors(self.ecc(gpu), Errors(0, 0))

    def gpus_on_bus(self) -> list[str]:
        return [gpu.pci_address or "" for gpu in self.gpus()]

    def balances_numa(self) -> bool:
        return False


class CpuHost(Host):
    """Divides the host's CPUs and memory into equal slots. Otherwise vLLM would bind every engine to the same cores."""

    def __init__(self, count: int) -> None:
        self._count = count

    def gpus(self) -> list[Gpu]:
        env, memory_bytes = self.visible([]), psutil.virtual_memory().total // self._count
        return [Gpu(f"GPU-c000{index:012x}", "CPU slot", None, memory_bytes, env=env) for index in range(self._count)]

    def visible(self, gpus: Sequence[Gpu]) -> Variables:
        threads = max(1, (os.cpu_count() or 1) // self._count)
        return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}


def _stub_id(index: int) -> str:
    return f"GPU-57ab{index:012x}"


def _stub_gpu(index: int) -> Gpu:
    return Gpu(_stub_id(index), "simulated MI350P", f"0000:{index + 1:02x}:00.0", MI350P_MEMORY_BYTES, index % 2)
