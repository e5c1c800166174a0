"""The file of `pool selftest --report`, for a vendor or a bug report. It holds no secret, prompt or customer's name."""

import contextlib
import os
import platform
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import psutil

from pool.config.schema import Config
from pool.domain.status import Status
from pool.node.hardware import sysfs
from pool.node.hardware.detection import detect
from pool.node.preflight.report import Report
from pool.selftest.log_ends import log_ends
from pool.selftest.redaction import Redactor
from pool.selftest.results import Results
from pool.store import keys
from pool.store.folder import StateFolder

VERSION = 1


@dataclass(frozen=True)
class Reported:
    """What a report is about. A pool that does not run has only its configuration, and its vLLMs' versions."""

    config: Config
    vllm_versions: Collection[str] = ()
    status: Status | None = None
    preflight: Report | None = None
    current_logs: Collection[str] = ()


def compose(results: Results, pool: Reported, folder: StateFolder, root: Path) -> bytes:
    """`root` is that of sysfs."""
    environments = [dict(os.environ)]
    with contextlib.suppress(psutil.Error):
        environments += [psutil.Process(pool.status.pid).environ()] if pool.status else []
    redactor = Redactor(pool.config, environments, (key.spec.name for key in keys.load(folder.keys).keys))
    report = msgspec.to_builtins(results) | {
        "versions": _versions(pool, root),
        "topology": _topology(pool.status, pool.preflight, root),
        "configuration": redactor.config(),
        # Without the pool's environment, not all of the secrets that a start may quote are known.
        "logs": log_ends(folder.logs, pool.current_logs if len(environments) > 1 else ()),
    }
    for check in report["checks"]:
        del check["quoted"]
    heading = {"version": VERSION, "written_at": datetime.now(UTC).isoformat(timespec="seconds")}
    return msgspec.json.format(msgspec.json.encode(heading | redactor.scrubbed(report)), indent=1) + b"\n"


def _versions(pool: Reported, root: Path) -> dict[str, Any]:
    return {
        "gpu_pool": pool.status.version if pool.status else version("gpu-pool"),
        "vllm": sorted(set(filter(None, pool.vllm_versions))),
        "ray": version("ray"),
        "python": platform.python_version(),
        "system": platform.platform(),
        "amdgpu": sysfs.text(root / "module/amdgpu/version") or None,
        "nvidia": sysfs.text(root / "module/nvidia/version") or None,
    }


def _topology(status: Status | None, preflight: Report | None, root: Path) -> dict[str, Any]:
    fields = "id", "name", "pci_address", "numa_node", "memory_bytes"
    gpus = [
        {name: getattr(gpu, name) for name in (*fields, *(("state", "models", "sensors") if status else ("problems",)))}
        for gpu in (status.gpus if status else detect(root).gpus())
    ]
    findings = msgspec.to_builtins(preflight)
    for gpu in findings["gpus"] if findings else ():  # A quarantine's cause may quote an engine's log.
        gpu["findings"] = [finding for finding in gpu["findings"] if finding["check"] != "quarantine"]
    host = {"cores": os.cpu_count(), "memory_bytes": psutil.virtual_memory().total}
    return host | {"backend": status and status.backend, "gpus": msgspec.to_builtins(gpus), "preflight": findings}
