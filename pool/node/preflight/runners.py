"""Runs probe jobs, either as processes of the engine's Python or on simulated GPUs."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from pool.config.schema import Config
from pool.domain.gpu import COLLECTIVE_SETTINGS, Gpu
from pool.node import logs
from pool.node.child import Child, describe_exit, inherited_variables
from pool.node.hardware.host import Host
from pool.node.hardware.simulated import Fault, StubHost
from pool.node.preflight import probe
from pool.node.preflight.evidence import Job, Outcome, Result

_SETTINGS = {**COLLECTIVE_SETTINGS, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class Runner(Protocol):
    deadline_s: float

    async def run(self, job: Job, gpus: Sequence[Gpu]) -> Result:
        """Runs one job on the GPUs. Cancelling the call stops the job."""


class ProcessRunner:
    def __init__(self, python: list[str] | None, host: Host, device_type: str, config: Config, log: Path | None):
        self.deadline_s = config.pool.probe_timeout_s
        self._inherited = inherited_variables(config.secret_variables)
        self._python = python
        self._host = host
        self._device_type = device_type
        self._log = log

    async def run(self, job: Job, gpus: Sequence[Gpu]) -> Result:
        if self._python is None:
            return Result(Outcome.NOT_RUN, "the Python of vLLM's environment was not found")
        command = [*self._python, probe.__file__, job, self._device_type]
        variables = {**self._inherited, **_SETTINGS, **self._host.visible(gpus)}
        env = {name: value for name, value in variables.items() if value is not None}
        with tempfile.TemporaryDirectory(prefix="pool-probe-", ignore_cleanup_errors=True) as folder:
            group = [[str(rank), str(len(gpus)), f"{folder}/rendezvous"] for rank in range(len(gpus))]
            ranks = [
                asyncio.create_task(_process([*command, *args], env, Path(folder, f"{rank}.log")))
                for rank, args in enumerate(group if job is Job.COLLECTIVE else [[]])
            ]
            try:
                for rank in asyncio.as_completed(ranks):
                    if not (result := await rank).passed:  # the other ranks would wait for it until the timeout
                        break
                return result
            finally:
                for task in ranks:
                    task.cancel()
                await asyncio.wait(ranks)
                await asyncio.to_thread(self._keep_output, job, gpus, Path(folder))

    def _keep_output(self, job: Job, gpus: Sequence[Gpu], folder: Path) -> None:
        if self._log:
            logs.append(self._log, f"the {job} probe of {', '.join(gpu.id for gpu in gpus)}")
            for path in sorted(folder.glob("*.log")):
                logs.write(self._log, path.read_bytes())


async def _process(command: list[str], env: dict[str, str], log: Path) -> Result:
    status = await Child.start(command, log, env).wait()
    for line in logs.tail(log):
        if line.startswith(probe.ANSWER):
            return msgspec.json.decode(line.removeprefix(probe.ANSWER), type=Result)
    cause = " | ".join(logs.error_lines(log)) or "it printed nothing"
    return Result(Outcome.CRASHED, f"the probe {describe_exit(status)}: {cause}")


class SimulatedRunner:
    """Simulates probes. Its speeds are close to those published for MI350Ps, within a socket and across sockets."""

    deadline_s = 0.2

    def __init__(self, host: StubHost) -> None:
        self._host = host

    async def run(self, job: Job, gpus: Sequence[Gpu]) -> Result:
        match job:
            case Job.COMPUTE if self._host.has(Fault.WRONG_PRODUCT, gpus):
                return Result(Outcome.WRONG, "entries of a matrix product were wrong")
            case Job.PEER if self._host.has(Fault.CORRUPT_COPIES, gpus):
                return Result(Outcome.WRONG, "bytes of a peer copy were wrong")
            case Job.COLLECTIVE if self._host.has(Fault.HANGING_COLLECTIVE, gpus):
                await asyncio.Event().wait()
        return Result(Outcome.PASSED, gb_per_s=(55.0 if len({gpu.numa_node for gpu in gpus}) == 1 else 45.0,))
