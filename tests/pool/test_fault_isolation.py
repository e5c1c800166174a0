"""A fault in the real parts around the control plane stays where it arose."""

import asyncio
import logging
import sys

import pytest

from pool.cli import output
from pool.control.waiting import until
from pool.node.engine_process import Launch, ReplicaFiles
from pool.node.helper_process import HelperProcess
from pool.serve.deployment import ServeDeployment
from pool.serve.head import explain_loss

SENDS_TWO_MESSAGES = """
import asyncio, socket, sys
from router.channel import Channel

async def main():
    channel = await Channel.over(socket.socket(fileno=int(sys.argv[1])), None)
    channel.send(0), channel.send(1)
    async for _ in channel:
        pass

asyncio.run(main())
"""


async def test_a_launch_that_cannot_be_written_is_a_failed_start(tmp_path):
    launch = Launch(command=["x"], env={"A": "\udcff"}, cwd="/", cpus=(), locks=("lock",), log=str(tmp_path / "log"))
    await (deployment := ServeDeployment(ReplicaFiles(tmp_path, "a"), tmp_path / "log", "", launch)).run()
    assert deployment.is_gone and "could not launch" in deployment.exit.error_lines


async def test_a_message_that_cannot_be_handled_does_not_end_the_helper(tmp_path):
    helper, handled = HelperProcess("helper", [sys.executable, "-c", SENDS_TWO_MESSAGES], int, tmp_path / "log"), []
    helper.on_message = lambda number: handled.append(1 / number)
    running = asyncio.create_task(helper.run())
    assert await until(lambda: handled or running.done(), 30) and helper.child
    running.cancel()
    await asyncio.wait([running])


def test_the_warnings_of_libraries_take_the_same_unblocked_way_to_the_terminal(monkeypatch):
    monkeypatch.setattr(output, "say", (lines := []).append)
    with output.logging_to_terminal():
        logging.getLogger("uvicorn.error").error("a traceback")
    assert lines == ["a traceback"]


@pytest.mark.parametrize(
    ("log", "check", "explanation"),
    [
        ("raylet.out", "port.has_value() Timed out waiting for file /run/metrics_agent_port_07", "host is too busy"),
        ("gcs_server.out", "status.ok() No space left on device", "its GCS. status.ok() No space left on device"),
        ("another.out", "unrelated", "lost its raylet or its GCS."),
    ],
)
def test_a_crash_of_ray_is_explained_from_rays_own_logs(tmp_path, log, check, explanation):
    (tmp_path / log).write_text(f"[21:39:05 C 7918 7918] An unexpected state. Check failed: {check}\n*** Stack ***\n")
    assert explanation in explain_loss(tmp_path) and "unrelated" not in explain_loss(tmp_path)
