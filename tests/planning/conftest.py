import json
from typing import NamedTuple

import pytest
from huggingface_hub import constants

from pool import cli
from pool.planning import planner


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def pool(tmp_path, monkeypatch, capsys):
    """Runs the `pool` command in this process, offline, in an empty folder, and with short trials."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POOL_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("POOL_SYSFS", str(tmp_path / "sys"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(planner, "EFFORT", 150_000)

    def run(*args):
        monkeypatch.setattr("sys.argv", ["pool", *args])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Ran(stop.value.code, *capsys.readouterr())

    return run
