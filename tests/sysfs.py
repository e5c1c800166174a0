"""Builds a fake sysfs tree in the layout of the amdgpu driver."""

NODES = "class/kfd/kfd/topology/nodes"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def add_node(sysfs, number, **properties):
    write(sysfs / NODES / f"{number}/properties", "\n".join(f"{key} {value}" for key, value in properties.items()))


def add_gpu(sysfs, node, unique_id, bus, function=0, gib=144, **pci_files):
    location = {"domain": 0, "location_id": bus << 8 | function}
    add_node(sysfs, node, simd_count=512, vendor_id=4098, device_id=30120, unique_id=unique_id, **location)
    write(sysfs / NODES / f"{node}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {gib << 30}")
    for name, text in pci_files.items():
        write(sysfs / f"bus/pci/devices/0000:{bus:02x}:00.0" / name, text)


def attach(sysfs, node, unique_id, bus, uplink="0000:c0:01.1", **pci_files):
    """Adds a healthy MI350P behind its own two bridges. Returns the folders on its PCIe path, root port first."""
    names = [uplink, f"0000:{bus - 2:02x}:00.0", f"0000:{bus - 1:02x}:00.0", f"0000:{bus:02x}:00.0"]
    path = [sysfs.joinpath("devices/pci0000:c0", *names[: depth + 1]) for depth in range(len(names))]
    for hop in path:
        for end in ("current", "max"):
            write(hop / f"{end}_link_width", 16)
            write(hop / f"{end}_link_speed", "32.0 GT/s PCIe")
        write(hop / "aer_dev_correctable", "RxErr 0\nTOTAL_ERR_COR 0")
    (sysfs / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (sysfs / "bus/pci/devices" / names[-1]).symlink_to(path[-1])
    healthy = {"vendor": "0x1002", "class": "0x120000", "mem_info_vram_used": 300 << 20, "numa_node": 0}
    for name, text in (healthy | {"ras/umc_err_count": "ue: 0\nce: 0"} | pci_files).items():
        write(path[-1] / name, text)
    if node is not None:
        add_gpu(sysfs, node, unique_id, bus)
    return path
