import pytest
from huggingface_hub import constants

from pool.planning import planner
from tests.in_process import command_in


@pytest.fixture
def pool(tmp_path, monkeypatch):
    """Runs the `pool` command in this process, offline, in an empty folder, and with short trials."""
    monkeypatch.setenv("POOL_SYSFS", str(tmp_path / "sys"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(planner, "EFFORT", 150_000)
    return command_in(tmp_path, monkeypatch)
