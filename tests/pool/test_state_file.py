"""target.json: its migrations, and files that cannot be read."""

import json
import shutil

import pytest

from pool.domain.desired import Quarantine
from pool.errors import PoolError
from pool.store.desired_state import StateFile
from tests.release.interface import RELEASE

GPUS = [f"GPU-57ab{index:012x}" for index in range(4)]


async def migrated(source, tmp_path):
    file = StateFile(path := shutil.copyfile(source, tmp_path / "target.json"))
    await file.save(stored := file.load())
    assert (json.loads(path.read_text())["version"], file.load()) == (3, stored)
    return stored


async def test_format_1_opens(tmp_path):
    stored = await migrated(RELEASE / "target-format-1.json", tmp_path)
    assert [(it.gpus, it.model) for it in stored.replicas] == [((GPUS[0],), "other"), ((GPUS[1],), "chat")]


async def test_format_2_opens_whole(tmp_path):
    old = json.loads((RELEASE / "state/target.json").read_text()) | {"left_short": {"chat": 2}}
    (tmp_path / "old.json").write_text(json.dumps(old))
    stored = await migrated(tmp_path / "old.json", tmp_path)
    assert {it.gpus[0]: it.model for it in stored.replicas} == old["assignments"]
    assert stored.quarantined == {GPUS[3]: Quarantine(old["quarantined"][GPUS[3]], ("peer",))}
    assert (stored.removed, stored.no_preempt, stored.stub_gpus) == ({GPUS[2]}, {"chat": 2}, (3, 4))


@pytest.mark.parametrize(
    ("content", "fix"), [('{"version": 4}', "Upgrade"), ('{"vers', "Restore it"), ('{"version": 3}', "Restore it")]
)
def test_a_file_that_cannot_be_read_is_an_error_with_a_fix(tmp_path, content, fix):
    (tmp_path / "target.json").write_text(content)
    with pytest.raises(PoolError, match=fix):
        StateFile(tmp_path / "target.json").load()
