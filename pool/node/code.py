"""Keeps a private copy of the code that a pool runs.

`pip install` replaces the installed files under a running pool. The pool starts its helpers from the copy, so they stay
of its own version until `pool upgrade`, and an upgrade that fails can return to the copy.
"""

import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from pool.config.models_file import SHIPPED

_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("pool", "router")


def pin(run: Path, keep: Collection[Path] = ()) -> Path:
    """Copies this process's code into the run folder, and returns the copy. Other copies go, except those to `keep`."""
    for old in run.glob("code-*"):
        if old != _ROOT and old not in keep:
            shutil.rmtree(old, ignore_errors=True)
    copy = Path(tempfile.mkdtemp(prefix="code-", dir=run))
    for package in _PACKAGES:
        shutil.copytree(_ROOT / package, copy / package)
    shutil.copy(SHIPPED, copy / "pool/shipped.toml")  # A checkout keeps it outside the package.
    return copy


def make_current(copy: Path) -> None:
    """Has helpers start from this copy. Ray's workers follow too, as they only know the link."""
    (draft := copy.with_name("code.new")).unlink(missing_ok=True)
    draft.symlink_to(copy)
    draft.replace(copy.with_name("code"))


def environment(run: Path) -> Mapping[str, str]:
    """Returns the environment in which Python finds the current copy first."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, (str(run / "code"), os.getenv("PYTHONPATH"))))}
