"""python -m pool.serve.head RUN_FOLDER CHANNEL_FD: starts the pool's own Ray, and sends back its address.

Ray ends with the process that started it, so this process does nothing else that could fail.
"""

import asyncio
import contextlib
import os
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import ray

from pool.node import logs
from pool.node.child import is_running
from router.channel import Channel

OBJECT_STORE_BYTES = 100 << 20  # The store is unused, and would take 30% of the host's memory by default.
MAX_STARTING_REPLICAS = 8
WATCH_S = 2.0
VITAL_PROCESSES = ("raylet", "gcs_server")


def start_ray(run: str) -> str:
    context = ray.init(
        address="local",
        num_cpus=min(os.cpu_count() or 1, MAX_STARTING_REPLICAS),
        num_gpus=0,  # Ray counts GPUs once and hands them out by index, so the pool pins engines by itself.
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        log_to_driver=False,
        _temp_dir=f"{run}/ray",  # Ray opens this folder to everyone, so it must lie inside a private one.
    )
    return str(context.address_info["gcs_address"])  # type: ignore[attr-defined]


def explain_loss(ray_logs: Path) -> str:
    """Returns why Ray ended. Ray writes the cause only to its own logs, where an operator would not look."""
    lines = [line for name in VITAL_PROCESSES for line in logs.tail(ray_logs / f"{name}.out")]
    failed_check = next((line.partition("Check failed: ")[2] for line in lines if "Check failed: " in line), "")
    if "Timed out waiting for file" in failed_check:  # This deadline of 15 s is compiled into the raylet.
        return "Ray missed its own deadline for starting, probably because the host is too busy; stop other work on it"
    return f"Ray lost its raylet or its GCS. {failed_check}".strip()


def exit_with_ray(run: str) -> None:
    """Exits when Ray loses its raylet or its GCS. Ray itself would carry on, but could restart no engine."""
    head = psutil.Process()
    vital: set[int] = set()
    workers: list[psutil.Process] = []
    while all(map(is_running, vital)):
        workers = head.children(recursive=True)
        for child in head.children():
            with contextlib.suppress(psutil.Error):
                if child.name() in VITAL_PROCESSES:
                    vital.add(child.pid)
        time.sleep(WATCH_S)
    print("error:", explain_loss(Path(run, "ray/session_latest/logs")), flush=True)
    for worker in workers:  # They have process groups of their own, and hold the GPUs.
        with contextlib.suppress(psutil.Error):
            worker.kill()
    os._exit(1)


async def main(run: str, control: socket.socket) -> None:
    channel: Channel[str, None] = await Channel.over(control, None)
    watcher = threading.Thread(target=exit_with_ray, args=[run], daemon=True)
    watcher.start()  # Ray can lose a process while it starts, too.
    channel.send(start_ray(run))
    watcher.join()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))))
