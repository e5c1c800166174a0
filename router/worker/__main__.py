"""python -m router.worker AUTHORITY_PATH LISTENING_FD TAKING_FD PASSING_FD CHANNEL_FD: a worker's process.

The control plane owns the sockets, so they outlast any worker.
"""

import asyncio

from router import process
from router.channel import Channel
from router.gc_tuning import collect_garbage
from router.http.listener import Handoff, raise_file_limit
from router.protocol import WorkerCommand, WorkerReport
from router.worker.server import Worker


async def serve(authority_path: str, *fds: str) -> None:
    listening, taking, passing, control = map(process.inherited, fds)
    channel: Channel[WorkerReport, WorkerCommand] = await Channel.over(control, WorkerCommand)
    worker = Worker(listening, channel, process.dialer(authority_path), Handoff(taking, passing))
    collecting = asyncio.create_task(collect_garbage(lambda: len(worker.listener.connections)))
    await worker.run()
    collecting.cancel()


if __name__ == "__main__":
    raise_file_limit()
    process.run(serve)
