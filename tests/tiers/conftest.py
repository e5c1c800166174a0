from pathlib import Path
from types import SimpleNamespace

import pytest

from pool.config.schema import Config, KvTiersTable, Model
from pool.control.resolver import catalog_of, resolve
from pool.domain.backend import Backend
from pool.domain.deployment import Deployment, Health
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


def engine_spec(name="llama-3.3-70b", **tiers):
    config = Config(models={name: Model(kv_tiers=KvTiersTable(**tiers) if tiers else None)})
    return resolve(catalog_of(config, Backend.STUB, Path("models.toml"), {}), name, GPU)


def replica(name, tiers, health=Health.READY):
    desired = SimpleNamespace(spec=SimpleNamespace(tiers=tiers))
    return SimpleNamespace(deployment=Deployment(kv_name=name), desired=desired, health=health)
