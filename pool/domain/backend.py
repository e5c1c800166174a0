"""What a pool's engines run on."""

from enum import StrEnum


class Backend(StrEnum):
    GPU = "gpu"
    CPU = "cpu"
    STUB = "stub"
