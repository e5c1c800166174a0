"""Detects whether a host has AMD or NVIDIA GPUs. A pool uses one vendor, because a vLLM build supports only one."""

import os
from pathlib import Path

from pool.node.hardware.amd import NODES, AmdHost
from pool.node.hardware.host import PciHost
from pool.node.hardware.nvidia import NvidiaHost


def detect(sysfs: Path) -> PciHost:
    amd, nvidia = AmdHost(sysfs), NvidiaHost(sysfs)
    # NVML always describes the real host. With another sysfs root, it is asked only if that tree lists NVIDIA GPUs.
    may_be_nvidia = sysfs == Path("/sys") or nvidia.gpus_on_bus()
    host = nvidia if may_be_nvidia and not any(gpu.usable for gpu in amd.gpus()) and nvidia.gpus() else amd
    host.select(os.environ)
    return host


def no_gpu_advice(sysfs: Path) -> str:
    if hidden := detect(sysfs).describe_selection():
        return hidden
    on_bus = AmdHost(sysfs).gpus_on_bus() + NvidiaHost(sysfs).gpus_on_bus()
    return (
        f"No AMD GPU was found under {sysfs / NODES}, and no NVIDIA GPU through NVML.\n"
        + (f"The PCI bus has GPUs that no driver offers: {', '.join(on_bus)}.\n" if on_bus else "")
        + "On a GPU host, load the driver (sudo modprobe amdgpu); in a container, pass /dev/kfd and /dev/dri.\n"
        "Without a GPU, `pool up --stub 4` runs simulated GPUs, and `pool up --cpu 1` a CPU build of vLLM."
    )
