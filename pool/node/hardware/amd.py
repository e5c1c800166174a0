"""Reads AMD GPUs from sysfs, which needs no ROCm library and starts no GPU runtime."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pool.domain.gpu import Errors, Gpu, Sensors, Variables
from pool.node.hardware.host import PciHost
from pool.node.hardware.sysfs import DEVICES, counts, cpus_near, number, pcie_errors, text

NODES = "class/kfd/kfd/topology/nodes"
MAX_SCANS = 5

_KFD_DEVICE = Path("/dev/kfd")
_VRAM_HEAPS = (1, 2)
_NAMES = {0x740F: "MI210", 0x74A1: "MI300X", 0x74A2: "MI308X", 0x74A5: "MI325X", 0x75A0: "MI350X", 0x75A8: "MI350P"}
_ACCESS_FIX = "join the render group (sudo usermod -aG render $USER), or give the container /dev/kfd and /dev/dri"
_TUNING = {  # AMD's recommended settings for Instinct GPUs
    "VLLM_ROCM_USE_AITER": "1",
    "HIP_FORCE_DEV_KERNARG": "1",
    "SAFETENSORS_FAST_GPU": "1",
    "TORCH_BLAS_PREFER_HIPBLASLT": "1",
}

Properties = dict[str, int]


class AmdHost(PciHost):
    pci_classes = "0x1200", "0x0380"  # those of Instinct GPUs

    def every_gpu(self) -> list[Gpu]:
        """Scans for GPUs until two scans agree, because the driver rebuilds its sysfs tree when a GPU is added."""
        gpus = _scan(self.sysfs)
        for _ in range(MAX_SCANS):
            gpus, before = _scan(self.sysfs), gpus
            if gpus == before:
                break
        return gpus

    def selecting_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        rocr = [name for name in ["ROCR_VISIBLE_DEVICES"] if name in environ]  # even an empty value counts
        hip = [name for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if environ.get(name)][:1]
        return {name: environ[name] for name in rocr + hip}

    def visible(self, gpus: Sequence[Gpu]) -> Variables:
        return pinning([gpu.id for gpu in gpus])

    def ecc(self, gpu: Gpu) -> Errors | None:
        """Totals the ECC errors. Newer GPUs count errors in aca_BLOCK, and may repeat them in BLOCK_err_count."""
        blocks: dict[str, Errors] = {}
        for path in [*gpu.device.glob("ras/*_err_count"), *gpu.device.glob("ras/aca_*")] if gpu.device else []:
            if found := counts(path):
                block = path.name.removesuffix("_err_count").removeprefix("aca_")
                errors = Errors(found.get("ce", 0), found.get("ue", 0) + found.get("de", 0))  # de: deferred errors
                blocks[block] = Errors(*map(max, errors, blocks.get(block, errors)))
        return Errors(*map(sum, zip(*blocks.values(), strict=True))) if blocks else None

    def used_bytes(self, gpu: Gpu) -> int | None:
        return number(gpu.device / "mem_info_vram_used") if gpu.device else None

    def sensors(self, gpu: Gpu, busy: float = 0) -> Sensors:
        if not (device := gpu.device):
            return Sensors()
        percent = number(device / "gpu_busy_percent")
        load = None if percent is None or percent > 100 else percent / 100  # all bits set means unknown
        readings = Sensors(self.used_bytes(gpu), load, _temperature_c(device), _power_w(device))
        return readings.with_errors(self.ecc(gpu), pcie_errors(device))


def pinning(ids: Sequence[str]) -> Variables:
    """Returns the environment variables that pin a process to these GPUs."""
    # ROCr filters by id, and HIP then indexes the remaining GPUs. vLLM needs CUDA's variable to agree with HIP's.
    indices = ",".join(map(str, range(len(ids))))
    return {
        "ROCR_VISIBLE_DEVICES": ",".join(ids),
        "HIP_VISIBLE_DEVICES": indices,
        "CUDA_VISIBLE_DEVICES": indices,
        "GPU_DEVICE_ORDINAL": None,
        "HSA_OVERRIDE_GFX_VERSION": None,
    }


def _temperature_c(device: Path) -> float | None:
    """Returns the GPU's temperature. Sensors are found by label, because an MI350P has no temp1_input."""
    labels = device.glob("hwmon/hwmon*/temp*_label")
    found = {text(label): number(label.with_name(label.name.replace("label", "input"))) for label in labels}
    return next((milli / 1e3 for label in ("junction", "edge", "mem") if (milli := found.get(label))), None)


def _power_w(device: Path) -> float | None:
    """Returns the GPU's power draw. An MI350P has only power1_input, and older GPUs have only power1_average."""
    files = (path for name in ("average", "input") for path in device.glob(f"hwmon/hwmon*/power1_{name}"))
    return next((micro / 1e6 for micro in map(number, files) if micro), None)


def _scan(sysfs: Path) -> list[Gpu]:
    folders = sorted((each for each in (sysfs / NODES).glob("*") if each.name.isdigit()), key=lambda f: int(f.name))
    nodes = {folder: _properties(folder) for folder in folders}
    cpu_nodes = [int(folder.name) for folder, node in nodes.items() if node.get("simd_count") == 0]
    partitions: defaultdict[str, list[Path]] = defaultdict(list)
    for folder, node in nodes.items():
        if node.get("simd_count"):
            partitions[_pci_address(node)].append(folder)
    gpus = [_gpu(sysfs, address, partitions[address], cpu_nodes) for address in partitions]

    ids = Counter(gpu.id for gpu in gpus)
    clash = "another GPU has the same id, so neither can be pinned; update their firmware and the amdgpu driver"
    gpus = [replace(gpu, problems=(*gpu.problems, clash)) if ids[gpu.id] > 1 and gpu.usable else gpu for gpu in gpus]
    return gpus + [
        Gpu(f"node-{folder.name}", "unknown", problems=(f"{folder} cannot be read; {_ACCESS_FIX}",))
        for folder, node in nodes.items()
        if "simd_count" not in node
    ]


def _gpu(sysfs: Path, address: str, partitions: list[Path], cpu_nodes: list[int]) -> Gpu:
    node = _properties(partitions[0])
    device = sysfs / DEVICES / address
    gpu_id = f"GPU-{node.get('unique_id', 0):016x}"
    numa_node = _numa_node(device, partitions[0], cpu_nodes)

    problems = []
    mode = text(device / "current_compute_partition")
    if len(partitions) > 1 or mode in ("DPX", "TPX", "QPX", "CPX"):
        split = f"into {len(partitions)}" if len(partitions) > 1 else f"({mode})"
        fix = f"sudo amd-smi set --gpu {address} --compute-partition SPX"
        problems.append(f"it is partitioned {split}, and a replica needs a whole GPU; run `{fix}`")
    if not node.get("unique_id"):
        problems.append("it reports no hardware id, so it cannot be pinned; use an Instinct GPU and a current driver")
    if _KFD_DEVICE.exists() and not os.access(_KFD_DEVICE, os.R_OK | os.W_OK):
        problems.append(f"this user cannot open {_KFD_DEVICE}; {_ACCESS_FIX}")
    return Gpu(
        gpu_id,
        _NAMES.get(node.get("device_id", 0), f"AMD {node.get('device_id', 0):04x}"),
        address,
        _memory_bytes(device, partitions),
        numa_node,
        tuple(problems),
        cpus_near(sysfs, device, numa_node),
        pinning([gpu_id]),
        device if device.is_dir() else None,
        _TUNING,
    )


def _pci_address(node: Properties) -> str:
    """Returns the whole GPU's PCI address. The function bits, which hold a partition's index, are dropped."""
    location = node.get("location_id", 0)
    return f"{node.get('domain', 0):04x}:{location >> 8:02x}:{(location >> 3) & 31:02x}.0"


def _memory_bytes(device: Path, partitions: list[Path]) -> int | None:
    banks = [_properties(bank) for partition in partitions for bank in partition.glob("mem_banks/*")]
    total = sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _VRAM_HEAPS)
    return total or number(device / "mem_info_vram_total")


def _numa_node(device: Path, folder: Path, cpu_nodes: list[int]) -> int | None:
    if (stated := number(device / "numa_node")) is not None:
        return stated
    # The driver lists one topology node for each NUMA node, in order, and links each GPU directly to its own node.
    linked = {_properties(link).get("node_to") for link in folder.glob("io_links/*")}
    return next((index for index, node in enumerate(cpu_nodes) if node in linked), None)


def _properties(folder: Path) -> Properties:
    return counts(folder / "properties")
