"""Runs the stub engine: python -m pool.engines.stub serve MODEL [vLLM's flags]."""

import argparse
import asyncio
import os
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path

from aiohttp import web

from pool.config.vllm_flags import PARSERS_WITHOUT_BUDGET
from pool.engines.stub.adapters import Adapters
from pool.engines.stub.answers import ServedModel
from pool.engines.stub.api import Api
from pool.engines.stub.cache import BLOCK_TOKENS
from pool.engines.stub.engine import Engine
from pool.engines.stub.faults import VARIABLE, EngineFault, Faults
from pool.engines.stub.neighbours import Neighbours
from pool.engines.stub.scheduler import Scheduler
from pool.engines.stub.setup import hardware, parse_flags
from pool.errors import PoolError
from pool.sizing.fit import DEFAULT_UTILIZATION

BACKLOG = 2048


def build(flags: argparse.Namespace) -> tuple[Engine, web.Application]:
    timing, limits = hardware(flags)
    faults = Faults(os.environ.get(VARIABLE, ""))
    if EngineFault.SMALL_CACHE in faults:
        limits = replace(limits, kv_tokens=max(limits.kv_tokens // 4, flags.max_model_len + BLOCK_TOKENS))
    shape, kv_tokens = timing.shape, limits.kv_tokens
    served = ServedModel(
        name=flags.served_model_name or flags.model,
        source=flags.model,
        context_length=flags.max_model_len or min(shape.max_context, kv_tokens - BLOCK_TOKENS),
        width=min(timing.gpus * shape.width or 1024, 1024),
        calls_tools=flags.enable_auto_tool_choice,
        reasons=bool(flags.reasoning_parser),
        pooling=flags.runner == "pooling",
        takes_thinking_budget=flags.reasoning_parser not in PARSERS_WITHOUT_BUDGET or bool(flags.reasoning_config),
    )
    engine = Engine(Scheduler(timing, limits), served.name, _neighbours(flags), faults)
    loads_adapters = flags.enable_lora and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1"
    adapters = Adapters(served.name, flags.max_lora_rank) if loads_adapters else None
    billions = timing.gpus * shape.parameters / 1e9
    where = f"{timing.gpus} MI350Ps" if timing.gpus > 1 else "an MI350P"
    print(
        f"This is gpu-pool's stub engine. It plays {served.name} as a {billions:.3g}B model "
        f"on {where}, with a context of {served.context_length:,} tokens and a KV cache of {kv_tokens:,}."
    )
    return engine, Api(engine, served, flags.max_num_queued_reqs, adapters=adapters).application()


def _neighbours(flags: argparse.Namespace) -> Neighbours | None:
    """Checks the GPUs that the engine was pinned to. If it takes only a part of one, others may be on that GPU."""
    if not (visible := os.environ.get("ROCR_VISIBLE_DEVICES")):
        return None
    if flags.tensor_parallel_size > (count := len(visible.split(","))):
        raise PoolError(f"--tensor-parallel-size is {flags.tensor_parallel_size}, but {count} GPUs are visible")
    is_shared = flags.uds and flags.gpu_memory_utilization < DEFAULT_UTILIZATION and count == 1
    return Neighbours(Path(flags.uds).with_name(f"{visible}.turns")) if is_shared else None


async def serve(flags: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # vLLM also exits with status 0 on SIGTERM
    engine, app = build(flags)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    if flags.uds:
        await web.UnixSite(runner, flags.uds, backlog=BACKLOG).start()
    elif flags.fd:
        await web.SockSite(runner, socket.socket(fileno=flags.fd), backlog=BACKLOG).start()
    else:
        await web.TCPSite(runner, "127.0.0.1", flags.port, backlog=BACKLOG).start()
    await engine.run()


if __name__ == "__main__":
    try:
        asyncio.run(serve(parse_flags(sys.argv[1:])))
    except PoolError as error:
        sys.exit(f"ValueError: {error}")
