"""Reads NVIDIA GPUs through NVML, the management library that comes with their driver."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import pynvml as nvml

from pool.domain.gpu import Errors, Gpu, Sensors, Variables
from pool.node.hardware import sysfs
from pool.node.hardware.host import PciHost

T = TypeVar("T")


class NvidiaHost(PciHost):
    def gpus(self) -> list[Gpu]:
        gpus = []
        with suppress(nvml.NVMLError), _session():  # a host without the driver has no GPUs
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):  # preflight reports a GPU that does not answer, from gpus_on_bus
                    gpus.append(self._card(nvml.nvmlDeviceGetHandleByIndex(index)))
        return sorted(gpus, key=lambda gpu: gpu.pci_address or "")

    def visible(self, gpus: Sequence[Gpu]) -> Variables:
        return _pinning([gpu.id for gpu in gpus])

    def ecc(self, gpu: Gpu) -> Errors | None:
        return _ask(gpu, _ecc)

    def used_bytes(self, gpu: Gpu) -> int | None:
        return _ask(gpu, _used_bytes)

    def sensors(self, gpu: Gpu, busy: float = 0) -> Sensors:
        readings, ecc = _ask(gpu, lambda card: (_readings(card), _if_supported(_ecc, card))) or (Sensors(), None)
        return readings.with_errors(ecc, sysfs.pcie_errors(gpu.device) if gpu.device else None)

    def gpus_on_bus(self) -> list[str]:
        return list(sysfs.devices(self.sysfs, "0x10de", ("0x0300", "0x0302")))

    def _card(self, card: Any) -> Gpu:
        gpu_id, pci = nvml.nvmlDeviceGetUUID(card), nvml.nvmlDeviceGetPciInfo(card)
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        device = self.sysfs / sysfs.DEVICES / address
        numa_node, problems = sysfs.number(device / "numa_node"), []
        with suppress(nvml.NVMLError):  # most GPUs do not support MIG
            if nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
                cure = f"sudo nvidia-smi -i {address} -mig 0"
                problems.append(f"it is partitioned (MIG), and a replica needs a whole card; run `{cure}`")
        return Gpu(
            gpu_id,
            nvml.nvmlDeviceGetName(card).removeprefix("NVIDIA "),
            address,
            nvml.nvmlDeviceGetMemoryInfo(card).total,
            numa_node,
            tuple(problems),
            sysfs.cpus_near(self.sysfs, device, numa_node),
            _pinning([gpu_id]),
            device if device.is_dir() else None,
        )


def _pinning(ids: Sequence[str]) -> Variables:
    return {"CUDA_VISIBLE_DEVICES": ",".join(ids), "HIP_VISIBLE_DEVICES": None, "ROCR_VISIBLE_DEVICES": None}


def _ecc(card: Any) -> Errors:
    kinds = nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    return Errors(*(nvml.nvmlDeviceGetTotalEccErrors(card, kind, nvml.NVML_VOLATILE_ECC) for kind in kinds))


def _used_bytes(card: Any) -> int:
    # Version 1 of this call counts the driver's reserved memory as used.
    return int(nvml.nvmlDeviceGetMemoryInfo(card, nvml.nvmlMemory_v2).used)


def _readings(card: Any) -> Sensors:
    return Sensors(
        _if_supported(_used_bytes, card),
        _if_supported(lambda it: nvml.nvmlDeviceGetUtilizationRates(it).gpu / 100, card),
        _if_supported(lambda it: float(nvml.nvmlDeviceGetTemperature(it, nvml.NVML_TEMPERATURE_GPU)), card),
        _if_supported(lambda it: nvml.nvmlDeviceGetPowerUsage(it) / 1000, card),
    )


def _if_supported(question: Callable[[Any], T], card: Any) -> T | None:
    with suppress(nvml.NVMLError):
        return question(card)
    return None


def _ask(gpu: Gpu, question: Callable[[Any], T]) -> T | None:
    with suppress(nvml.NVMLError), _session():
        return question(nvml.nvmlDeviceGetHandleByUUID(gpu.id))
    return None


@contextmanager
def _session() -> Iterator[None]:
    """Initializes NVML for one query. Sessions are kept short because NVML discovers GPUs only when it starts."""
    nvml.nvmlInit()
    try:
        yield
    finally:
        nvml.nvmlShutdown()
