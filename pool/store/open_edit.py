"""fabric-edit.json: the edit that the pool may have open on the fabric. The file exists only while there is one."""

from pathlib import Path
from typing import Any

from pool.store import versioned

VERSION = 1
_FIX = "Cancel any open edit in LIQID's interface, and delete the file"


class OpenEdit(versioned.Versioned):
    fabric: dict[str, Any]  # The [fabric] table at that time, which holds no secret.
    opened_by: str  # This and the next are paths of LIQID's API.
    cancelled_by: str
    subject: dict[str, Any]


def load(path: Path) -> OpenEdit | None:
    return versioned.load(path, OpenEdit, VERSION, _FIX)
