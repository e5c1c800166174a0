"""python -m router.batches AUTHORITY_PATH CHANNEL_FD: the batch runner's process."""

from router import process
from router.batches.runner import BatchRunner
from router.channel import Channel
from router.http.listener import raise_file_limit
from router.protocol import WorkerCommand, WorkerReport


async def serve(authority_path: str, control: str) -> None:
    channel: Channel[WorkerReport, WorkerCommand] = await Channel.over(process.inherited(control), WorkerCommand)
    await BatchRunner(channel, process.dialer(authority_path)).run()


if __name__ == "__main__":
    raise_file_limit()
    process.run(serve)
