"""python -m pool.serve.driver RUN_FOLDER CHANNEL_FD: makes Ray Serve run the applications that it is sent.

The driver only connects to Ray, so it can crash and be started again while every engine keeps running.
"""

import asyncio
import socket
import sys

import ray
from ray import serve

from pool.serve.cluster import Applications
from pool.serve.replica import ServeReplica
from router.channel import Channel

HEARTBEAT_S = 5.0
RETRY_S = 0.5


def application(run: str, name: str) -> serve.RunTarget:
    """Each replica is an application of its own. Within one application, Serve would choose which replica to stop."""
    deployment = serve.deployment(
        ServeReplica,
        ray_actor_options={"num_cpus": 0},
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0,  # Serve has no requests to wait for, because the router drains.
    )
    return serve.RunTarget(deployment.bind(run, name), name=name, route_prefix=None)


def converge(run: str, wanted: frozenset[str]) -> None:
    running = serve.status().applications.keys()
    if new := [application(run, name) for name in sorted(wanted - running)]:
        serve.run_many(new, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
    for name in running - wanted:
        serve.delete(name, _blocking=False)


async def follow(run: str, control: socket.socket) -> None:
    """Applies each list of applications, and sends heartbeats. The control plane replaces a driver that sends none."""
    channel: Channel[bool, Applications] = await Channel.over(control, Applications)
    if (wanted := await channel.receive()) is None:
        return
    ray.init(address=wanted.ray_address, log_to_driver=False)
    serve.start(proxy_location="Disabled")
    changed, receiving = True, asyncio.create_task(channel.receive())
    while wanted:
        try:
            if changed:
                converge(run, wanted.names)
            changed = False
            channel.send(True)
        except Exception as error:  # Ray restarts Serve's controller, and Serve has no single error type meanwhile.
            print(f"Serve failed, and will be asked again: {error!r}", flush=True)
        if (await asyncio.wait([receiving], timeout=RETRY_S if changed else HEARTBEAT_S))[0]:
            wanted, changed, receiving = receiving.result(), True, asyncio.create_task(channel.receive())


if __name__ == "__main__":
    asyncio.run(follow(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))))
