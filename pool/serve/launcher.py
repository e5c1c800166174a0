"""Launches engines through Ray Serve."""

import asyncio
import contextlib
import os
from collections.abc import Container, Sequence
from dataclasses import replace
from secrets import token_hex

import psutil

from pool.domain.deployment import Deployment, Instance
from pool.domain.desired import DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import COLLECTIVE_SETTINGS, Gpu
from pool.engines.vllm import command
from pool.engines.vllm.client import EngineClient
from pool.engines.vllm.compile_caches import with_lasting_caches
from pool.errors import PoolError
from pool.node.child import inherited_variables, wait_until_gone
from pool.node.engine_process import STOP_WAIT_S, Launch, ReplicaFiles
from pool.node.hardware.host import Host
from pool.node.kv_files import KvFiles
from pool.serve.cluster import Cluster
from pool.serve.deployment import ServeDeployment
from pool.store.folder import StateFolder

OVERDUE_S = 120.0


class ServeLauncher:
    connect = staticmethod(EngineClient)

    def __init__(self, folder: StateFolder, host: Host) -> None:
        self.cluster = Cluster(folder)
        self._host = host
        self._folder, self._run = folder, folder.run
        self._kv_files = KvFiles(folder)
        self._deployments: dict[asyncio.Task[None], ServeDeployment] = {}
        self._waiting_since: dict[str, float] = {}

    def launch(self, spec: EngineSpec, gpus: Sequence[Gpu], weights_path: str, secrets: Container[str]) -> Deployment:
        kv_name = self._kv_files.new_name() if spec.tiers else ""
        launch = plan_launch(spec, gpus, self._host, weights_path, kv_name, self._folder, secrets)
        # The name is new each time, so that Serve's late removal of an earlier application cannot end this one.
        return self._watch(f"{gpus[0].id}-{token_hex(4)}", spec.log_name(gpus[0].id), kv_name, launch)

    def adopt(self, application: str, replica: DesiredReplica, kv_name: str, instance: Instance | None) -> Deployment:
        """Takes over an application that an earlier version of the pool launched."""
        deployment = self._watch(application, replica.log_name, kv_name, None)
        deployment.instance = instance
        return deployment

    def publish(self, now: float) -> None:
        """Tells Ray which applications should run, and raises while Ray is overdue with one of them."""
        launched = [deployment for deployment in self._deployments.values() if deployment.is_launched]
        self.cluster.publish(frozenset(deployment.files.name for deployment in launched))
        self._waiting_since = {
            it.files.name: self._waiting_since.get(it.files.name, now) for it in launched if not it.instance
        }
        if now > min(self._waiting_since.values(), default=now) + OVERDUE_S:
            raise PoolError(
                f"an engine has waited over {OVERDUE_S:g} s for Ray. The host may be too busy; see `pool logs ray`."
            )

    async def close(self) -> None:
        """Ends the engines and Ray. They would end with this process too, but `pool down` must not return first."""
        self.cluster.head.stopping = self.cluster.driver.stopping = True
        processes = await asyncio.to_thread(
            self.cluster.processes
        )  # Once a parent is gone, its children are not found.
        for deployment in self._deployments.values():
            deployment.stop()
        if self._deployments:
            await asyncio.wait(list(self._deployments), timeout=3 * STOP_WAIT_S)
        await asyncio.to_thread(lambda: _kill([*processes, *self.cluster.processes()]))

    def _watch(self, application: str, log: str, kv_name: str, launch: Launch | None) -> ServeDeployment:
        deployment = ServeDeployment(ReplicaFiles(self._run, application), self._folder.log(log), kv_name, launch)
        self._deployments[task := asyncio.create_task(deployment.run())] = deployment
        task.add_done_callback(self._deployments.pop)
        return deployment


def plan_launch(
    spec: EngineSpec,
    gpus: Sequence[Gpu],
    host: Host,
    weights_path: str,
    kv_name: str,
    folder: StateFolder,
    secrets: Container[str] = (),
) -> Launch:
    """Returns an engine's command line and environment. `secrets` names the variables that it must not inherit."""
    # vLLM builds kernels with tools that are installed beside it, so its folder is added to PATH.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(spec.program[0])])
    inherited = inherited_variables(secrets) | {"PATH": path}
    offloading = spec.tiers.arguments(kv_name) if spec.tiers else []
    adapters = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if spec.adapter_slots else {}
    first, smallest = gpus[0], min(gpus, key=lambda gpu: gpu.memory_bytes or 0)
    as_one = (
        replace(first, env=host.visible(gpus), tuning={**first.tuning, **COLLECTIVE_SETTINGS}) if gpus[1:] else first
    )
    return Launch(
        command=[*spec.program, "serve", weights_path, *spec.arguments_on(smallest), *offloading],
        env=with_lasting_caches(command.environment(inherited, adapters | dict(spec.env), as_one)),
        cwd=os.getcwd(),
        cpus=tuple(sorted({cpu for gpu in gpus for cpu in gpu.cpus})),
        locks=tuple(str(gpu.device or folder.lock(gpu.id)) for gpu in gpus),
        log=str(folder.log(spec.log_name(first.id))),
        shares_gpu=spec.share < 1,
    )


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    wait_until_gone([process.pid for process in processes], STOP_WAIT_S)
