from pathlib import Path
from types import SimpleNamespace

import pytest

from pool.config.schema import Config, KvTiersTable, Model
from pool.control.health import Health
from pool.control.resolver import Resolver
from pool.domain.backend import Backend
from pool.node import kv_files
from pool.node.hardware.simulated import StubHost
from pool.store.folder import StateFolder

(GPU,) = StubHost(1).gpus()


@pytest.fixture
def state(tmp_path):
    (tmp_path / "state").mkdir()
    return StateFolder(tmp_path / "state")


@pytest.fixture
def shm(tmp_path, monkeypatch):
    (tmp_path / "shm").mkdir()
    monkeypatch.setattr(kv_files, "SHARED_MEMORY", tmp_path / "shm")
    return tmp_path / "shm"


def recipe(name="llama-3.3-70b", **tiers):
    config = Config(models={name: Model(kv_tiers=KvTiersTable(**tiers) if tiers else None)})
    return Resolver(config, Backend.STUB, Path("models.toml"), {}).recipe(name, GPU)


def deployment(name, tiers, health=Health.READY):
    running = SimpleNamespace(is_running=lambda: True)
    return SimpleNamespace(tiers_name=name, recipe=SimpleNamespace(tiers=tiers), health=health, instance=running)
