"""The pool's own Ray. Its driver is a child process, so Ray's environment, signals and crashes stay out of ours."""

import asyncio
import contextlib
import os
import secrets
from pathlib import Path

import psutil

from pool.interpreter import python_module
from pool.node.helper_process import HelperProcess
from pool.store.folder import StateFolder, write_whole

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback, on Linux too
    "RAY_AUTH_MODE": "token",  # every replica opens a gRPC port on all interfaces, and this is its only guard
    "RAY_worker_niceness": "0",  # engines inherit these two
    "RAY_worker_oom_score_adjustment": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # or Ray kills replicas when the host's memory is nearly full
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ROTATION_MAX_BYTES": str(16 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}


def ray_environment(state: StateFolder) -> dict[str, str]:
    home, token = state.run / "home", state.path / "ray-token"
    home.mkdir(exist_ok=True)
    # Without this file in HOME, Ray asks cloud metadata addresses at its start, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    write_whole(token, secrets.token_hex(32).encode())
    foreign = ("RAY_", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "HF_TOKEN")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
    user_base = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))  # for `pip install --user`
    return inherited | _SETTINGS | {"HOME": str(home), "PYTHONUSERBASE": user_base, "RAY_AUTH_TOKEN_PATH": str(token)}


class Cluster(HelperProcess[set[str], None]):
    """Publish the names of the berths that should have a replica."""

    def __init__(self, state: StateFolder) -> None:
        command = [*python_module("pool.serve.driver"), str(state.run)]
        super().__init__("ray", command, None, state, env=ray_environment(state), cwd=state.run)
        self.needed = asyncio.Event()

    async def run(self) -> None:
        await self.needed.wait()  # a catalog of `urls` models has no use for Ray
        await super().run()

    def processes(self) -> list[psutil.Process]:
        """Ray's, and the engines below them."""
        with contextlib.suppress(psutil.Error):
            if self.pid:
                return [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        return []
