"""Runs one test on the visible GPUs: python probe.py JOB DEVICE_TYPE [RANK WORLD_SIZE RENDEZVOUS_FILE].

The engine's Python runs this script, so it imports nothing from the pool. It prints ANSWER and one line of JSON.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

ANSWER = "probe answer: "
BLOCK_BYTES = {"cuda": 256 << 20, "cpu": 4 << 20}  # ROCm's PyTorch calls its GPUs "cuda" too
MEMORY_SHARE = 0.9
REPEATS = 5


class WrongError(Exception):
    pass


class Probe:
    def __init__(self, torch: Any, kind: str) -> None:
        self.torch = torch
        self.kind = kind
        self.on_gpu = kind == "cuda"
        self.block_bytes = BLOCK_BYTES[kind]

    def compute(self) -> dict[str, Any]:
        self._fill_memory(self._device(0))
        self._multiply(self._device(0))
        return {}

    def peer(self) -> dict[str, Any]:
        ways = [(0, 1), (1, 0)]
        direct = not self.on_gpu or all(self.torch.cuda.can_device_access_peer(*way) for way in ways)
        return {"gb_per_s": [self._copy(*map(self._device, way)) for way in ways], "direct": direct}

    def collective(self, rank: int, size: int, rendezvous: str) -> dict[str, Any]:
        torch, device = self.torch, self._device(rank)
        if self.on_gpu:
            torch.cuda.set_device(device)
        backend = "nccl" if self.on_gpu else "gloo"  # on ROCm, "nccl" is RCCL
        torch.distributed.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=size)
        base = (torch.arange(self.block_bytes // 16 + 3, device=device) % 1009).float()  # integers, so sums are exact
        times = []
        for turn in range(REPEATS):
            values = base + rank + turn
            times.append(self._timed(partial(torch.distributed.all_reduce, values), device))
            _compare(values, (base + turn) * size + size * (size - 1) // 2, "sums of an all-reduce")
        bus_bytes = base.numel() * 4 * 2 * (size - 1) / size
        return {"gb_per_s": [bus_bytes / statistics.median(times) / 1e9]}

    def _fill_memory(self, device: Any) -> None:
        """Tests memory: writes a unique value to each word, then its inverse, to find stuck bits and address faults."""
        torch, words = self.torch, self.block_bytes // 8
        room = torch.cuda.mem_get_info(device)[0] * MEMORY_SHARE if self.on_gpu else 8 * self.block_bytes

        def pattern(index: int) -> Any:
            return torch.arange(index * words, (index + 1) * words, device=device).mul_(0x2545F4914F6CDD1D)

        blocks = [pattern(index) for index in range(max(int(room // self.block_bytes) - 4, 1))]
        for index, block in enumerate(blocks):
            _compare(block, pattern(index), "words of memory")
            block.bitwise_not_()
        for index, block in enumerate(blocks):
            _compare(block, pattern(index).bitwise_not_(), "words of memory")

    def _multiply(self, device: Any) -> None:
        """Tests a matrix product. The entries are -1, 0 and 1, so the result is exact even in 16 bits."""
        torch, side = self.torch, 1024 if self.on_gpu else 128
        left, right = torch.randint(-1, 2, (2, side, side), generator=torch.Generator().manual_seed(0)).double()
        expected = left @ right
        for dtype in (torch.float32, torch.float16, torch.bfloat16) if self.on_gpu else (torch.float32,):
            product = torch.matmul(left.to(device, dtype), right.to(device, dtype))
            _compare(product.cpu().double(), expected, "entries of a matrix product")

    def _copy(self, source: Any, target: Any) -> float:
        """Tests peer copies against the same bytes sent through the host. Returns their speed in GB/s."""
        torch = self.torch
        for size in (1, 4093, (1 << 20) + 13, self.block_bytes):
            data = torch.randint(0, 256, (size,), dtype=torch.uint8)
            sent, expected = data.to(source), data.to(target)
            times = []
            for _ in range(REPEATS):
                received = expected.bitwise_not()
                times.append(self._timed(partial(received.copy_, sent), source, target))
                _compare(received, expected, "bytes of a peer copy")
        return self.block_bytes / statistics.median(times) / 1e9

    def _timed(self, work: Callable[[], object], *devices: Any) -> float:
        def when_idle() -> float:
            for device in devices if self.on_gpu else ():
                self.torch.cuda.synchronize(device)
            return time.perf_counter()

        started = when_idle()
        work()
        return when_idle() - started

    def _device(self, index: int) -> Any:
        return self.torch.device(self.kind, index) if self.on_gpu else self.torch.device(self.kind)


def _compare(found: Any, expected: Any, what: str) -> None:
    if not found.equal(expected):
        wrong = int((found.cpu() != expected.cpu()).count_nonzero())  # on a GPU, counting needs 8 bytes per entry
        raise WrongError(f"{wrong:,} of {expected.numel():,} {what} were wrong")


def _answer(outcome: str, **fields: Any) -> None:
    print(f"\n{ANSWER}{json.dumps({'outcome': outcome, **fields})}", flush=True)


def main(job: str, kind: str, *group: str) -> None:
    try:
        import torch
    except ImportError as error:
        return _answer("not run", detail=f"{sys.executable} cannot import PyTorch ({error})")
    probe = Probe(torch, kind)
    try:
        if job == "collective":
            _answer("passed", **probe.collective(int(group[0]), int(group[1]), group[2]))
            torch.distributed.barrier()  # a rank that exited early would break the others' last all-reduce
        else:
            _answer("passed", **(probe.peer() if job == "peer" else probe.compute()))
    except WrongError as wrong:
        _answer("wrong", detail=str(wrong))
    except torch.cuda.OutOfMemoryError:  # an engine on the same GPU may be using most of its memory
        _answer("not run", detail="a GPU has too little free memory for the probe")


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # RCCL can abort or hang while it shuts down
