"""python -m router.authority LISTENING_FD CHANNEL_FD: the authority's process.

The control plane owns the socket on which workers connect, so they can queue there while the authority restarts.
"""

import asyncio

from router import process
from router.authority.server import Authority
from router.channel import Channel
from router.gc_tuning import collect_garbage
from router.protocol import AuthorityCommand, AuthorityReport


async def serve(*fds: str) -> None:
    listening, control = map(process.inherited, fds)
    channel: Channel[AuthorityReport, AuthorityCommand] = await Channel.over(control, AuthorityCommand)
    listening.setblocking(False)
    authority = Authority(listening, channel)
    collecting = asyncio.create_task(collect_garbage(lambda: sum(len(it.requests) for it in authority.workers)))
    await authority.run()
    collecting.cancel()


if __name__ == "__main__":
    process.run(serve)
