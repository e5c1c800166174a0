"""Reads NVIDIA GPUs through NVML, the management library that comes with their driver."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import pynvml as nvml

from pool.domain.gpu import Errors, Gpu, Sensors, Variables
from pool.node.hardware import sysfs
from pool.node.hardware.host import PciHost

T = TypeVar("T")


class NvidiaHost(PciHost):
    vendor, pci_classes = "0x10de", ("0x0300", "0x0302")

    def every_gpu(self) -> list[Gpu]:
        gpus = []
        with suppress(nvml.NVMLError), _session():  # a host without the driver has no GPUs
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):  # preflight reports a GPU that does not answer, from gpus_on_bus
                    gpus.append(self._read_gpu(nvml.nvmlDeviceGetHandleByIndex(index)))
        return sorted(gpus, key=lambda gpu: gpu.pci_address or "")

    def selecting_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in environ.items() if name == "CUDA_VISIBLE_DEVICES"}

    def visible(self, gpus: Sequence[Gpu]) -> Variables:
        return _pinning([gpu.id for gpu in gpus])

    def ecc(self, gpu: Gpu) -> Errors | None:
        return _query_gpu(gpu, _ecc)

    def used_bytes(self, gpu: Gpu) -> int | None:
        return _query_gpu(gpu, _used_bytes)

    def sensors(self, gpu: Gpu, busy: float = 0) -> Sensors:
        readings, ecc = _query_gpu(gpu, _readings) or (Sensors(), None)
        return readings.with_errors(ecc, sysfs.pcie_errors(gpu.device) if gpu.device else None)

    def _read_gpu(self, handle: Any) -> Gpu:
        gpu_id, pci = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetPciInfo(handle)
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        device = self.sysfs / sysfs.DEVICES / address
        numa_node, problems = sysfs.number(device / "numa_node"), []
        with suppress(nvml.NVMLError):  # most GPUs do not support MIG
            if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
                fix = f"sudo nvidia-smi -i {address} -mig 0"
                problems.append(f"it is partitioned (MIG), and a replica needs a whole GPU; run `{fix}`")
        return Gpu(
            gpu_id,
            nvml.nvmlDeviceGetName(handle).removeprefix("NVIDIA "),
            address,
            nvml.nvmlDeviceGetMemoryInfo(handle).total,
            numa_node,
            tuple(problems),
            sysfs.cpus_near(self.sysfs, device, numa_node),
            _pinning([gpu_id]),
            device if device.is_dir() else None,
        )


def _pinning(ids: Sequence[str]) -> Variables:
    return {"CUDA_VISIBLE_DEVICES": ",".join(ids), "HIP_VISIBLE_DEVICES": None, "ROCR_VISIBLE_DEVICES": None}


def _ecc(handle: Any) -> Errors:
    kinds = nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    return Errors(*(nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC) for kind in kinds))


def _used_bytes(handle: Any) -> int:
    # Version 1 of this call counts the driver's reserved memory as used.
    return int(nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).used)


def _readings(handle: Any) -> tuple[Sensors, Errors | None]:
    sensors = Sensors(
        _if_supported(_used_bytes, handle),
        _if_supported(lambda it: nvml.nvmlDeviceGetUtilizationRates(it).gpu / 100, handle),
        _if_supported(lambda it: float(nvml.nvmlDeviceGetTemperature(it, nvml.NVML_TEMPERATURE_GPU)), handle),
        _if_supported(lambda it: nvml.nvmlDeviceGetPowerUsage(it) / 1000, handle),
    )
    return sensors, _if_supported(_ecc, handle)


def _if_supported(query: Callable[[Any], T], handle: Any) -> T | None:
    with suppress(nvml.NVMLError):
        return query(handle)
    return None


def _query_gpu(gpu: Gpu, query: Callable[[Any], T]) -> T | None:
    with suppress(nvml.NVMLError), _session():
        return query(nvml.nvmlDeviceGetHandleByUUID(gpu.id))
    return None


@contextmanager
def _session() -> Iterator[None]:
    """Initializes NVML for one query. Sessions are kept short because NVML discovers GPUs only when it starts."""
    nvml.nvmlInit()
    try:
        yield
    finally:
        nvml.nvmlShutdown()
