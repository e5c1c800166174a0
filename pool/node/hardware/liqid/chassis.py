"""Reads which GPUs a chassis has free, and plans how one of them is attached to this host.

A GPU moves from the chassis's free pool to the pool of the machine's group, and from there to the machine. Each move
is made inside an edit. The bodies of the calls embed whole objects, as they were read.
"""

import re
from dataclasses import dataclass
from typing import Self

from pool.errors import PoolError, did_you_mean
from pool.node.hardware.liqid.client import Call, Client, FabricError, Json

MAX_NAMED = 12

_UNWELL = re.compile(r"off|down|fail|fault|error|inactive|missing", re.IGNORECASE)


@dataclass(frozen=True)
class Edit:
    """One change to the fabric. While it is open, other administrators may be unable to make theirs."""

    what: str
    calls: tuple[Call, Call, Call, Call]  # These open the edit, make its change, commit it and cancel it.
    subject: Json  # The body of all calls but the change.
    change: Json


@dataclass(frozen=True)
class FreeGpu:
    status: Json
    is_in_group: bool  # It is already in the pool of this machine's group.

    @property
    def name(self) -> str:
        return f"{self.status.get('name')!s:.100}"

    @property
    def vendor(self) -> str:
        return _pci_id(self.status.get("vid"))

    @property
    def pci_id(self) -> str:
        return f"{self.vendor}:{_pci_id(self.status.get('did'))}"

    @property
    def state(self) -> str:
        return f"{self.status.get('device_state') or 'unknown'!s:.100}"

    def obstacle(self, vendor: str) -> str:
        """Returns why a host whose GPUs are from this vendor cannot use it, or "" if it can."""
        if _UNWELL.search(self.state):
            return f"its state is {self.state}"
        return "it is from another vendor" if self.vendor not in ("", _pci_id(vendor)) else ""


@dataclass(frozen=True)
class Chassis:
    machine: Json
    group: Json
    coordinates: Json
    free: list[FreeGpu]  # Those in the group's pool come first.
    attached: list[str]  # The names of this machine's GPUs.

    @classmethod
    async def read(cls, client: Client, machine_name: str) -> Self:
        machine = await _read_machine(client, machine_name)
        group = next((it for it in await client.get("group") if it.get("grp_id") == machine.get("grp_id")), None)
        coordinates = next(iter(await client.get("coordinates")), None)
        if not (group and coordinates and type(group.get("grp_id")) is int):
            raise FabricError(f"The fabric lists no group or no coordinates for {machine_name}. See LIQID's interface.")
        pooled = await client.get(f"predevice?grp_id={group['grp_id']}&dev_type=gpu")
        unattached = [it.get("name") for it in pooled if it.get("mach_id") == "n/a"]
        free = [FreeGpu(it, True) for it in await client.get("status/gpu?filter=false") if it.get("name") in unattached]
        free += [FreeGpu(it, False) for it in await client.get("status/gpu?filter=true")]
        attached = [str(it.get("name")) for it in pooled if it.get("mach_id") == str(machine.get("mach_id"))]
        return cls(machine, group, coordinates, free, attached)

    @property
    def has_p2p(self) -> bool:
        return self.machine.get("p2p") == "on"

    def choose(self, wanted: str | None, vendor: str) -> FreeGpu:
        """Returns the free GPU with that name, or else the first that this host can use."""
        named = [gpu for gpu in self.free if wanted is None or gpu.name.lower() == wanted.strip().lower()]
        if usable := [gpu for gpu in named if not gpu.obstacle(vendor)]:
            return usable[0]
        if wanted is not None and not named:
            close = did_you_mean(wanted[:100], [gpu.name for gpu in self.free])
            raise PoolError(
                f"The chassis has no free GPU {wanted[:100]!r}.{close} `pool gpus` lists those that it has."
            )
        reasons = (f"{gpu.name} cannot be used: {gpu.obstacle(vendor)}." for gpu in named[:MAX_NAMED])
        raise PoolError(
            "\n".join(["The chassis has no free GPU for this host. Free one in LIQID's interface.", *reasons])
        )

    def edits_for(self, gpu: FreeGpu) -> list[Edit]:
        in_group = {"deviceStatus": gpu.status, "group": self.group}
        pool = {"grp_id": self.group["grp_id"], "fabr_id": self.group.get("fabr_id"), "coordinates": self.coordinates}
        to_group = Edit(
            f"moving {gpu.name} into the group {self.group.get('group_name')!s:.100}",
            (Call.EDIT_GROUP, Call.ADD_TO_GROUP, Call.COMMIT_GROUP, Call.CANCEL_GROUP),
            pool,
            in_group,
        )
        to_machine = Edit(
            f"connecting {gpu.name} to the machine {self.machine.get('mach_name')!s:.100}",
            (Call.EDIT_MACHINE, Call.ADD_TO_MACHINE, Call.COMMIT_MACHINE, Call.CANCEL_MACHINE),
            self.machine,
            {"groupDeviceRelator": in_group, "machine": self.machine},
        )
        return [to_machine] if gpu.is_in_group else [to_group, to_machine]


async def _read_machine(client: Client, name: str) -> Json:
    """Returns the machine that has this name, or else this id. A name that several have is refused."""
    machines = await client.get("machine")
    for key in ("mach_name", "mach_id"):
        match [machine for machine in machines if str(machine.get(key)) == name]:
            case [machine]:
                return machine
            case [_, *_] as several:
                ids = ", ".join(str(machine.get("mach_id")) for machine in several)
                raise FabricError(
                    f"Several machines are called {name}. Set fabric.machine to this host's id: {ids:.200}."
                )
    names = ", ".join(str(machine.get("mach_name")) for machine in machines[:MAX_NAMED]) or "none"
    raise FabricError(f"The fabric has no machine {name!r}. Set fabric.machine to this host's; it has {names:.500}.")


def _pci_id(value: object) -> str:
    found = re.fullmatch(r"(?:0x)?0*([0-9a-f]{4})", str(value).lower())
    return found[1] if found else ""
