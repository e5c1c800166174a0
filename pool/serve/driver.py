"""python -m pool.serve.driver RUN_FOLDER CHANNEL_FD: starts Ray, and runs the applications that it is sent."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable

import psutil
import ray
from ray import serve

from pool.node.child import is_running
from pool.serve.replica import Replica
from router.channel import Channel

OBJECT_STORE_BYTES = 100 << 20  # unused, and 30% of the host's memory by default
MAX_STARTING_REPLICAS = 8
WATCH_S = 2.0
MAX_TRIES, RETRY_S = 240, 0.5


def start_ray(run: str) -> None:
    ray.init(
        address="local",
        num_cpus=min(os.cpu_count() or 1, MAX_STARTING_REPLICAS),
        num_gpus=0,  # Ray counts cards once and hands them out by index, so engines are pinned without it
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        log_to_driver=False,
        _temp_dir=f"{run}/ray",  # Ray opens this folder to everyone, so it must lie inside a private one
    )
    serve.start(proxy_location="Disabled")


def application(run: str, berth: str) -> serve.RunTarget:
    """One for each card: within an application, Serve would choose which replica to stop or replace."""
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 0},
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0,  # Serve has no requests to wait for; the router drains
    )
    return serve.RunTarget(deployment.bind(run, berth), name=berth, route_prefix=None)


async def watch_ray() -> None:
    """Exits when Ray has lost a process that it cannot do without. Ray itself would carry on, healing nothing."""
    driver = psutil.Process()
    vital = [each.pid for each in driver.children() if each.name() in ("raylet", "gcs_server")]
    workers: list[psutil.Process] = []
    while all(map(is_running, vital)):
        workers = driver.children(recursive=True)
        await asyncio.sleep(WATCH_S)
    print("error: Ray lost its raylet or its GCS", flush=True)
    for worker in workers:  # they have process groups of their own, and hold the cards
        with contextlib.suppress(psutil.Error):
            worker.kill()
    os._exit(1)


async def insist(call: Callable[..., object], *args: object, **options: object) -> None:
    """Ray restarts Serve's controller if it dies. Exiting meanwhile would load every model again."""
    for tries_left in reversed(range(MAX_TRIES)):
        try:
            await asyncio.to_thread(call, *args, **options)
            return
        except Exception as error:  # Serve has no one type for it
            if not tries_left:
                raise
            print(f"Serve failed, and will be asked again: {error!r}", flush=True)
            await asyncio.sleep(RETRY_S)


async def follow(run: str, control: socket.socket) -> None:
    channel: Channel[None, set[str]] = await Channel.over(control, set[str])
    watching = asyncio.create_task(watch_ray())
    running: set[str] = set()
    async for wanted in channel:
        if new := [application(run, berth) for berth in sorted(wanted - running)]:
            await insist(
                serve.run_many, new, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
            )
        for berth in running - wanted:
            await insist(serve.delete, berth, _blocking=False)
        running = wanted
    watching.cancel()


if __name__ == "__main__":
    start_ray(sys.argv[1])
    asyncio.run(follow(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))))
