"""Where the pool looks for its catalog, its state and the host's devices."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field
from pydantic_settings import BaseSettings, SettingsConfigDict


def _xdg_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gpu-pool"


Location = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]


class Locations(BaseSettings):
    """File locations. They are not set in models.toml, so `pool down` finds the pool even if that file is broken."""

    model_config = SettingsConfigDict(env_prefix="POOL_", env_ignore_empty=True)

    config: Location | None = None
    state_dir: Location = Field(default_factory=_xdg_state_dir)
    sysfs: Location = Path("/sys")
