"""Checks that run nothing on a GPU: its PCIe link, error counts and memory use, and the host's settings."""

from collections.abc import Collection, Iterator, Sequence

from pool.domain.gpu import Errors, Gpu, Hop
from pool.node.preflight.evidence import Evidence, Readings
from pool.node.preflight.report import Finding, Level
from pool.sizing.fit import DEFAULT_UTILIZATION, gigabytes

MANY_CORRECTED = 100
IDLE_BYTES = 1 << 30  # an idle MI350P uses about 0.3 GiB

ECC_FIX = "reset the GPU or reboot, and replace it if errors return"
_RESEAT = "reseat the GPU and its cable or riser, or try another slot"


def check_gpu(gpu: Gpu, readings: Readings, shared: Collection[str]) -> list[Finding]:
    """Returns one GPU's findings. Faults on the `shared` bridges, which other GPUs use too, belong to the fabric."""
    own = {hop.address for hop in readings.after.path} - set(shared)
    setup = Finding("setup", Level.PASSED, "it is whole, and can be pinned")
    if gpu.problems:
        setup = Finding("setup", Level.FAILED, "; ".join(gpu.problems))
    return [setup, link(readings, own), aer(readings, own), _ecc(readings.after.ecc), _memory(gpu, readings)]


def link(readings: Readings, addresses: Collection[str]) -> Finding:
    path = readings.after.path
    hops = [hop for hop in path if hop.address in addresses and hop.width and hop.max_width]
    if not hops:
        return Finding("link", Level.NOT_RUN, "sysfs does not give the link's width")
    for hop in hops:
        # A link can only be as wide as its narrower end. The other end is the previous or the next hop.
        at = path.index(hop)
        possible = min(each.max_width for each in path[max(at - 1, 0) : at + 2] if each.max_width)
        if hop.width and hop.width < possible:
            detail = f"the PCIe link at {hop.address} is narrow: x{hop.width} of x{possible}"
            return Finding("link", Level.FAILED, detail, _RESEAT)
    gpu, narrowest = path[-1], min(hops, key=lambda hop: hop.width or 0)
    if (narrowest.width or 0) < (gpu.max_width or 0):
        detail = f"the PCIe link at {narrowest.address} has only x{narrowest.width}, for a GPU of x{gpu.max_width}"
        return Finding("link", Level.WARNING, detail, "use a wider slot, or accept slower loads")
    slowest = min((hop for hop in hops if hop.gt_per_s), key=lambda hop: hop.gt_per_s or 0, default=None)
    if slowest and (slowest.gt_per_s or 0) < (gpu.max_gt_per_s or 0):
        detail = f"the PCIe link at {slowest.address} runs at {slowest.gt_per_s:g} of {gpu.max_gt_per_s:g} GT/s"
        return Finding("link", Level.WARNING, detail, f"check the slot's generation in the firmware; else {_RESEAT}")
    speed = f"{slowest.gt_per_s:g} GT/s" if slowest else "an unknown speed"
    return Finding("link", Level.PASSED, f"x{narrowest.width} at {speed}")


def aer(readings: Readings, addresses: Collection[str]) -> Finding:
    """Checks the PCIe error counters. They count from boot, so only errors during the probes fail a link."""

    def total(path: Sequence[Hop]) -> Errors | None:
        counted = [hop.aer for hop in path if hop.address in addresses and hop.aer is not None]
        return Errors(*map(sum, zip(*counted, strict=True))) if counted else None

    before, after = total(readings.before.path), total(readings.after.path)
    if before is None or after is None:
        return Finding("aer", Level.NOT_RUN, "the kernel does not count its PCIe errors")
    if new := max(after.uncorrected - before.uncorrected, 0):
        return Finding("aer", Level.FAILED, f"{new} uncorrectable PCIe errors (AER) came during the probes", _RESEAT)
    if after.uncorrected or after.corrected > before.corrected or after.corrected >= MANY_CORRECTED:
        return Finding("aer", Level.WARNING, f"{_counted(after)} PCIe errors (AER)", f"if they rise, {_RESEAT}")
    return Finding("aer", Level.PASSED, f"{_counted(after)} PCIe errors")


def check_host(gpus: Sequence[Gpu], evidence: Evidence) -> Iterator[Finding]:
    if left := sorted(set(evidence.gpus_on_bus) - {gpu.pci_address for gpu in gpus}):
        fix = "see `sudo dmesg` for the driver's reason; older kernels stop at 8 GPUs, and a container needs each one"
        yield Finding("driver", Level.WARNING, f"the driver did not take the GPUs at {', '.join(left)}", fix)
    elif evidence.gpus_on_bus:
        yield Finding("driver", Level.PASSED, "it took every GPU on the bus")
    else:
        yield Finding("driver", Level.NOT_RUN, "sysfs lists no GPUs on the PCI bus")

    vitals = [evidence.readings[gpu.id].after for gpu in gpus if gpu.id in evidence.readings]
    modes = {each.iommu for each in vitals}
    if "translating" in modes:
        detail = "the IOMMU translates the GPUs' DMA, which can hang peer traffic"
        yield Finding("iommu", Level.WARNING, detail, "boot with iommu=pt")
    elif modes and None not in modes:
        yield Finding("iommu", Level.PASSED, " and ".join(sorted(map(str, modes))))
    else:
        yield Finding("iommu", Level.NOT_RUN, "sysfs does not give the IOMMU's mode")

    bridges = [hop for each in vitals for hop in each.path[:-1]]
    if redirecting := sorted({hop.address for hop in bridges if hop.redirects}):
        detail = f"ACS sends peer traffic through the CPU at {', '.join(redirecting)}"
        yield Finding("acs", Level.WARNING, detail, "on bare metal, turn ACS off in the firmware")
    elif bridges and all(hop.redirects is False for hop in bridges):
        yield Finding("acs", Level.PASSED, "no bridge redirects peer traffic")
    else:
        yield Finding("acs", Level.NOT_RUN, "the bridges' ACS settings cannot be read", "only root may read them")

    if evidence.balances_numa:
        detail = "automatic NUMA balancing is on, which stalls GPUs"
        yield Finding("numa_balancing", Level.WARNING, detail, "run `sudo sysctl kernel.numa_balancing=0`")
    elif evidence.balances_numa is None:
        yield Finding("numa_balancing", Level.NOT_RUN, "the kernel does not show the setting")
    else:
        yield Finding("numa_balancing", Level.PASSED, "off")


def _ecc(errors: Errors | None) -> Finding:
    if errors is None:
        return Finding("ecc", Level.NOT_RUN, "the driver does not count its ECC errors")
    detail = f"{_counted(errors)} ECC errors"
    if errors.uncorrected:
        return Finding("ecc", Level.FAILED, detail, ECC_FIX)
    if errors.corrected >= MANY_CORRECTED:
        return Finding("ecc", Level.WARNING, detail, "plan to replace the GPU; the pool drains it if they rise")
    return Finding("ecc", Level.PASSED, detail)


def _memory(gpu: Gpu, readings: Readings) -> Finding:
    used = readings.before.used_bytes
    if readings.in_use:
        return Finding("memory", Level.NOT_RUN, "an engine is using the GPU")
    if used is None or not gpu.memory_bytes:
        return Finding("memory", Level.NOT_RUN, "the driver does not say how much memory is in use")
    detail = f"{gigabytes(used)} of its memory is in use"
    if used <= IDLE_BYTES:
        return Finding("memory", Level.PASSED, detail)
    level = Level.FAILED if used > gpu.memory_bytes * (1 - DEFAULT_UTILIZATION) else Level.WARNING
    return Finding("memory", level, detail, "end the process that holds it; `amd-smi process` or `nvidia-smi` names it")


def _counted(errors: Errors) -> str:
    return f"{errors.uncorrected:,} uncorrectable and {errors.corrected:,} corrected"
