"""The commands that a running pool carries out: add-gpu, remove-gpu, move, restart, apply."""

import asyncio
import signal

from msgspec.structs import asdict

from pool.admin import client
from pool.cli.output import Narrator, say, say_json
from pool.control.operations.messages import Checked, Done, Failed, Task
from pool.errors import PoolError, UsageError
from pool.store.folder import StateFolder


def change(state: StateFolder, task: Task, as_json: bool) -> None:
    done = carry_out(state, task, as_json)
    if as_json:
        say_json(asdict(done))
    elif isinstance(done, Done):
        say(done.message)


def carry_out(state: StateFolder, task: Task, as_json: bool) -> Done | Checked:
    async def run() -> Done | Checked | Failed:
        narrator, call_off = Narrator(aside=as_json), asyncio.Event()

        def on_interrupt() -> None:
            say("Calling it off. The pool undoes its steps, also if you leave with a second Ctrl-C.", aside=True)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            call_off.set()

        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, on_interrupt)
        return await client.carry_out(state, task, lambda news: narrator.tell(news.subject, news.text), call_off)

    reply = asyncio.run(run())
    if isinstance(reply, Failed):
        raise (UsageError if reply.exit_status == UsageError.exit_status else PoolError)(reply.message)
    return reply
