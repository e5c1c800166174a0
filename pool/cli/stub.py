"""`pool stub`: serves instant answers for an application's tests."""

import asyncio
import json
import signal
from pathlib import Path

import uvloop

from pool.cli.output import say
from pool.testing.replies import Replies


def run_stub(port: int, replies_file: Path | None, as_json: bool) -> None:
    replies = Replies()
    if replies_file:
        replies.load(replies_file, "--replies")
    uvloop.run(_serve(port, replies, as_json))


async def _serve(port: int, replies: Replies, as_json: bool) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    from pool.testing.server import serving  # a slow import, so the signal handlers are installed first

    async with serving(port, replies) as urls:
        if as_json:
            say(json.dumps(urls))
        else:
            say(f"The stub is ready at {urls['url']}. It takes any model name and any API key. Ctrl-C stops it.")
            say(f"  OPENAI_BASE_URL={urls['openai_base_url']}\n  ANTHROPIC_BASE_URL={urls['anthropic_base_url']}")
        await stopped.wait()
