"""The host's inventory and sensor readings, as its BMC reports them. None means unknown."""

import msgspec


class Machine(msgspec.Struct, frozen=True):
    manufacturer: str | None = None
    model: str | None = None
    serial: str | None = None
    bios: str | None = None
    bmc_firmware: str | None = None
    processors: list[str] = msgspec.field(default_factory=list)
    memory_gib: float | None = None
    power_w: float | None = None  # the power draw of the whole host
    inlet_c: float | None = None
    temperatures: dict[str, float | None] = msgspec.field(default_factory=dict)
    fans_rpm: dict[str, float | None] = msgspec.field(default_factory=dict)

    def without_readings(self) -> "Machine":
        temperatures, fans = dict.fromkeys(self.temperatures), dict.fromkeys(self.fans_rpm)
        return msgspec.structs.replace(self, power_w=None, inlet_c=None, temperatures=temperatures, fans_rpm=fans)
