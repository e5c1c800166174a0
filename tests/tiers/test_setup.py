"""From models.toml to an engine's flags, and whether the host has room."""

import json
from collections import namedtuple

import pytest

from pool.config import models_file
from pool.config.schema import Config, Model
from pool.config.vllm_flags import flag_value
from pool.domain.kv_tiers import KvTiers
from pool.engines.stub import setup
from pool.errors import UsageError
from pool.node import host_budget
from pool.node.hardware.simulated import StubHost
from pool.node.kv_files import KvFiles
from pool.serve.launcher import plan_launch
from tests.tiers.conftest import GPU, engine_spec

Usage = namedtuple("Usage", "total free")


@pytest.fixture
def host(monkeypatch, shm):
    """512 GB of memory, half of it shared, and a disk of 2,000 GB with 1,100 free."""
    monkeypatch.setattr(host_budget, "host_memory_bytes", lambda: 512e9)
    sizes = {True: Usage(256 * 10**9, 0), False: Usage(2000e9, 1100e9)}
    monkeypatch.setattr(host_budget.shutil, "disk_usage", lambda path: sizes[path == shm])


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("kv_tiers = { memory_gb = 8, disk_gb = 80 }", "both disk_gb and disk_path"),
        ('kv_tiers = { memory_gb = 8, disk_gb = 80, disk_path = "kv" }', "whole path"),
        ('kv_tiers = { memory_gb = 8, disk_gb = 4, disk_path = "/kv" }', "above memory_gb"),
        ('kv_tiers = { disk_gb = 80, disk_path = "/kv" }', "kv_tiers.memory_gb is missing"),
        ("kv_tiers = { memory_gb = 8, disk = 80 }", "The valid keys are memory_gb, disk_gb, disk_path"),
        ('kv_tiers = { memory_gb = 8 }\ntask = "embed"', "models that generate"),
        ('kv_tiers = { memory_gb = 8 }\nurls = ["http://127.0.0.1:9100"]', "own GPUs"),
        ('kv_tiers = { memory_gb = 8 }\nvllm_args = ["--kv_offloading_size=4"]', "and --kv-offloading-size in"),
        ('kv_tiers = { memory_gb = 8 }\nvllm_args = ["--kv-transfer-config.a", "b"]', "and --kv-transfer-config in"),
    ],
)
def test_a_mistake_is_named(tmp_path, lines, said):
    (tmp_path / "models.toml").write_text(f"[models.m]\n{lines}\n")
    with pytest.raises(UsageError, match=said):
        models_file.load(tmp_path / "models.toml")


def test_each_launch_has_a_place_of_its_own_and_the_stub_reads_the_same_flag(state):
    it = engine_spec(memory_gb=64, disk_gb=500, disk_path="/nvme/kv")
    name = KvFiles(state).new_name()
    first = plan_launch(it, [GPU], StubHost(1), it.source, name, state)
    config = json.loads(flag_value(first.command, "--kv-transfer-config"))
    assert config["engine_id"] == name != KvFiles(state).new_name()
    assert config["kv_connector_extra_config"]["secondary_tiers"][0]["root_dir"] == f"/nvme/kv/{name}"
    _, limits = setup.hardware(setup.parse_flags(first.command[len(it.program) :]))
    assert limits.tiers == it.tiers_in_tokens()
    assert [tier.tokens for tier in limits.tiers] == [64e9 // 327_680, 500e9 // 327_680]
    assert "--kv-transfer-config" not in plan_launch(engine_spec(), [GPU], StubHost(1), "m", "", state).command
    assert "TORCHINDUCTOR_CACHE_DIR" in first.env


def test_another_size_is_another_engine_spec_so_apply_rolls_it():
    assert engine_spec(memory_gb=64) == engine_spec(memory_gb=64) != engine_spec(memory_gb=32) != engine_spec()


def claims(state, **tiers):
    """The room for these models, and a replica of each."""
    config = Config(models={name: Model(kv_tiers=it) for name, it in tiers.items()})
    return host_budget.measure([config], KvFiles(state)), *((name, KvTiers.of(config.models[name])) for name in tiers)


@pytest.mark.parametrize(
    ("count", "said"), [(5, "remount,size=300G"), (7, "448.0 GB (7 x 64.0 GB for a), and may take")]
)
def test_memory_tiers_must_fit_together(host, state, count, said):
    found, it = claims(state, a={"memory_gb": 64})
    assert not found.problems([it] * 4)
    assert said in found.problems([it] * count, [it] * 4)[0]
    assert not found.problems([it] * count, [it] * 8)  # it shrinks


def test_folders_on_one_disk_share_its_room_and_what_they_hold_is_not_counted_twice(host, state, tmp_path):
    tiers = {name: {"memory_gb": 1, "disk_gb": 501, "disk_path": str(tmp_path / name)} for name in "ab"}
    found, one, other = claims(state, **tiers)
    (problem,) = found.problems([one, other], [one])
    assert "need 1,002.0 GB" in problem and "has room for 1,000.0 GB" in problem
    (own := KvFiles(state)).make(folder := tmp_path / "a" / own.new_name())
    with (folder / "sparse.bin").open("wb") as file:
        file.truncate(2 * 10**9)
    assert not claims(state, **tiers)[0].problems([one, other], [one])


def test_a_disk_path_that_cannot_be_a_folder_is_refused(host, state, tmp_path):
    (tmp_path / "file").touch()
    found, it = claims(state, a={"memory_gb": 1, "disk_gb": 2, "disk_path": str(tmp_path / "file/kv")})
    assert "cannot write to" in found.problems([it])[0]
