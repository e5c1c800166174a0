"""`pool backup` and `pool restore`."""

import shutil
import zipfile

import pytest

from pool.store.folder import StateFolder
from router.batches.store import BatchStore
from tests.batches.test_store import LINES, result, running
from tests.in_process import command_in
from tests.release.interface import RELEASE


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(RELEASE / "state", tmp_path / "state")


@pytest.fixture
def pool(state, monkeypatch):
    return command_in(state, monkeypatch)


def business(pool):
    return [pool(*command.split(), "--json").json for command in ("usage", "keys list", "admin-token")]


def test_a_restored_folder_is_the_same_business_and_its_batch_goes_on(pool, state, tmp_path, monkeypatch):
    running(state / "batches").commit("batch_1", [result(LINES[0])])
    pool("keys", "credit", "acme", "5")
    before = business(pool)
    assert pool("backup", tmp_path / "b.zip").status == 0 and (tmp_path / "b.zip").stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("POOL_STATE_DIR", str(fresh := tmp_path / "another host"))
    assert pool("restore", tmp_path / "b.zip", "--json").json["replaced"] is None
    assert business(pool) == before and (fresh / "target.json").read_bytes() == (state / "target.json").read_bytes()
    store = BatchStore(fresh / "batches")
    assert store.lines("batch_1", None, 9) == LINES[1:] and store.path_of("file-1-output").read_bytes() == b"1\n"
    assert [it["action"] for it in pool("audit", "--json").json["entries"]] == [
        "key.credit",
        "token.create",
        "pool.restore",
    ]


def test_a_file_that_was_removed_by_hand_does_not_prevent_a_backup(pool, state, tmp_path, caplog):
    running(state / "batches").path_of("file-in").unlink()
    assert pool("backup", tmp_path / "b.zip").status == 0 and "file-in is gone" in caplog.text


def test_a_restore_moves_what_it_replaces_aside(pool, tmp_path, monkeypatch):
    before = business(pool)
    assert [pool("backup", tmp_path / "b.zip").status for _ in range(2)] == [0, 0]
    pool("keys", "create", "later")
    after, aside = business(pool), pool("restore", tmp_path / "b.zip", "--json").json["replaced"]
    assert business(pool) == before != after
    monkeypatch.setenv("POOL_STATE_DIR", aside)
    assert business(pool) == after


def rewritten(path, name, contents):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()} | {name: contents}
    with zipfile.ZipFile(path, "w") as archive:
        for each in members.items():
            archive.writestr(*each)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (lambda path: path.write_bytes((data := path.read_bytes())[:500] + bytes(50) + data[550:]), "damaged"),
        (lambda path: rewritten(path, "backup.json", '{"version": 2, "created_at": "", "made_by": ""}'), "newer"),
        (lambda path: rewritten(path, "keys.json", '{"version": 9}'), "newer"),
    ],
)
def test_a_bad_backup_changes_nothing(pool, state, tmp_path, harm, cause):
    pool("backup", path := tmp_path / "b.zip")
    before = business(pool)
    harm(path)
    assert cause in pool("restore", path).err and business(pool) == before and not list(state.glob("*re*-*"))


def test_no_other_file_is_overwritten_by_a_backup_or_by_a_restore(pool, state, tmp_path):
    assert "is not a backup" in pool("backup", state / "keys.json").err
    pool("backup", path := tmp_path / "b.zip")
    rewritten(path, "batches/../../outside", "x")
    with StateFolder(state).owned():
        assert "pool down" in pool("restore", path).err
    assert pool("restore", path).status == 0 and not list(tmp_path.rglob("outside"))
