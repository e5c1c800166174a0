"""The pool's own Ray. It runs in two helper processes, so Ray's environment, signals and crashes stay out of ours."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from pool.interpreter import python_module
from pool.node import code
from pool.node.helper_process import HelperProcess
from pool.store.folder import StateFolder, write_atomically

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This keeps Ray on loopback, on Linux too.
    "RAY_AUTH_MODE": "token",  # Every replica opens a gRPC port on all interfaces, and the token is its only guard.
    "RAY_worker_niceness": "0",  # Engines inherit this setting and the next.
    "RAY_worker_oom_score_adjustment": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # Otherwise Ray kills replicas when the host's memory is nearly full.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ROTATION_MAX_BYTES": str(16 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    # Ray's default deadlines for its own start are too short for a busy host.
    "RAY_gcs_server_port_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
}


class Applications(NamedTuple):
    ray_address: str
    names: frozenset[str]


class Driver(HelperProcess[Applications, bool]):
    max_silence_s = 120.0


class Head(HelperProcess[None, str]):
    address: str | None = None

    def on_message(self, message: str) -> None:
        self.address = message

    def on_exit(self) -> None:
        self.address = None


class Cluster:
    def __init__(self, folder: StateFolder) -> None:
        run, env, log = folder.run, _environment(folder.run), folder.log("ray")
        self.head = Head("Ray head", [*python_module("pool.serve.head"), str(run)], str, log, env, run)
        self.driver = Driver("Ray driver", [*python_module("pool.serve.driver"), str(run)], bool, log, env, run)
        self._driver_address: str | None = None

    @property
    def problem(self) -> str:
        """The driver cannot work without the head, so the head's problem hides the driver's."""
        return self.head.problem or self.driver.problem

    def publish(self, names: frozenset[str]) -> None:
        """Sets the applications that should run. A driver that was connected to an earlier head is replaced."""
        if self._driver_address not in (None, self.head.address):
            self.driver.kill()
        self._driver_address = self.head.address
        self.driver.publish(Applications(self.head.address, names) if self.head.address else None)

    def processes(self) -> list[psutil.Process]:
        """Returns all of Ray's processes, and the engines below them. It blocks."""
        found = []
        for pid in filter(None, (self.head.pid, self.driver.pid)):
            with contextlib.suppress(psutil.Error):
                found += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return found


def _environment(run: Path) -> Mapping[str, str]:
    home, token = run / "home", run / "ray-token"
    home.mkdir(exist_ok=True)
    # Without this file in HOME, Ray asks cloud metadata addresses at its start, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    if not token.exists():  # After an upgrade, Ray is already running with it.
        write_atomically(token, secrets.token_hex(32).encode())
    foreign = ("RAY_", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "HF_TOKEN")
    inherited = {key: value for key, value in code.environment(run).items() if not key.startswith(foreign)}
    user_base = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))  # For `pip install --user`.
    return inherited | _SETTINGS | {"HOME": str(home), "PYTHONUSERBASE": user_base, "RAY_AUTH_TOKEN_PATH": str(token)}
