"""Trimming and removing the files that KV tiers keep on the host."""

import itertools
import os

import pytest

from pool.domain.deployment import Health
from pool.domain.kv_tiers import KvTiers
from pool.node import kv_cleaner
from pool.node.kv_cleaner import KvCleaner
from pool.node.kv_files import KvFiles
from pool.store.folder import StateFolder
from tests.tiers.conftest import replica


@pytest.fixture
async def tier(state, shm, tmp_path, monkeypatch):
    """A tier of 500 bytes that holds ten chunks of 100, written in the order of their names."""
    monkeypatch.setattr(kv_cleaner, "usable_bytes", lambda folder: 10**9)
    own = KvFiles(state)
    live = [replica(own.new_name(), KvTiers(1, 500, tmp_path / "kv"))]
    cleaner, folder = KvCleaner(own, lambda: live), tmp_path / "kv" / live[0].deployment.kv_name
    await cleaner.trim_disks()
    for age in range(10):
        (path := folder / f"model_r0/abc/{age}_g0/{age}.bin").parent.mkdir(parents=True)
        path.write_bytes(bytes(100))
        os.utime(path, (age, age))
    return cleaner, folder


def held(folder):
    return sorted(int(path.stem) for path in folder.rglob("?.bin"))


async def test_the_least_recently_used_go_and_a_reader_keeps_its_file(tier):
    cleaner, folder = tier
    os.utime(folder / "model_r0/abc/0_g0/0.bin", (50, 0))
    (unfinished := folder / "model_r0/abc/9_g0/x.bin_1.tmp").write_bytes(bytes(100))
    with (folder / "model_r0/abc/1_g0/1.bin").open("rb") as reader:
        await cleaner.trim_disks()
        assert reader.read() == bytes(100)
    assert held(folder) == [0, 7, 8, 9]
    assert unfinished.exists() and len(list(folder.glob("*/*/*"))) == 4
    assert folder.stat().st_mode & 0o777 == 0o700


async def test_a_tier_gives_way_when_its_disk_fills(tier, monkeypatch):
    cleaner, folder = tier
    monkeypatch.setattr(kv_cleaner, "usable_bytes", lambda folder: -750)
    await cleaner.trim_disks()
    assert held(folder) == [8, 9]


async def test_tiers_on_one_disk_give_way_alike(state, shm, tmp_path, monkeypatch):
    own = KvFiles(state)
    live = [replica(own.new_name(), KvTiers(1, 5000, tmp_path / "kv")) for _ in range(3)]
    folders = [tmp_path / "kv" / each.deployment.kv_name for each in live]
    for folder, age in itertools.product(folders, range(10)):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{age}.bin").write_bytes(bytes(100))
    monkeypatch.setattr(kv_cleaner, "usable_bytes", lambda _: 2100 - 100 * len(held(tmp_path)))
    await KvCleaner(own, lambda: live).trim_disks()
    assert [(len(held(folder)), folder.stat().st_mode & 0o777) for folder in folders] == [(7, 0o700)] * 3


async def test_a_folder_on_a_disk_that_is_away_is_removed_once_it_is_back(tier, state, tmp_path):
    _, folder = tier
    folder.parent.rename(tmp_path / "away")
    await KvCleaner(KvFiles(state), list).trim_disks()
    (tmp_path / "away").rename(folder.parent)
    await KvCleaner(KvFiles(state), list).trim_disks()
    assert not folder.exists()


async def test_the_next_pool_removes_a_killed_ones_folders_and_nothing_else(tier, state, tmp_path):
    cleaner, folder = tier
    (theirs := tmp_path / "kv/theirs/weights.bin").parent.mkdir()
    theirs.write_bytes(bytes(1000))
    os.utime(theirs, (0, 0))
    (folder / "link").symlink_to(theirs.parent)
    await cleaner.trim_disks()
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/kv-tiers").symlink_to(state.path / "kv-tiers")
    await KvCleaner(KvFiles(StateFolder(tmp_path / "copy")), list).trim_disks()
    assert held(folder) == [6, 7, 8, 9]
    await KvCleaner(KvFiles(state), list).trim_disks()
    assert not folder.exists() and theirs.exists() and not KvFiles(state).folders()


async def test_a_folder_that_is_replaced_by_a_link_is_left_alone(tier, tmp_path):
    cleaner, folder = tier
    folder.rename(tmp_path / "theirs")
    folder.symlink_to(tmp_path / "theirs")
    await cleaner.trim_disks()
    assert held(tmp_path / "theirs") == list(range(10))


async def test_only_a_loading_engines_memory_keeps_its_name(state, shm):
    own = KvFiles(state)
    loading, ready, killed = (own.new_name() for _ in range(3))
    for name in (loading, ready, killed, "someone-elses"):
        (shm / f"vllm_offload_{name}.mmap").touch()
    cleaner = KvCleaner(own, lambda: [replica(loading, KvTiers(1), Health.LOADING), replica(ready, KvTiers(1))])
    await cleaner.free_memory()
    assert list(own.in_memory()) == [loading]
    await KvCleaner(own, list).free_memory()
    assert [path.name for path in shm.iterdir()] == ["vllm_offload_someone-elses.mmap"]


async def test_a_broken_disk_is_reported_once(state, tmp_path, caplog):
    (tmp_path / "file").touch()
    live = [replica(KvFiles(state).new_name(), KvTiers(1, 2, tmp_path / "file"))]
    cleaner = KvCleaner(KvFiles(state), lambda: live)
    await cleaner.trim_disks()
    await cleaner.trim_disks()
    assert caplog.text.count("cannot be looked after") == 1
