"""Edits on a mock of LIQID's director. Whatever fails, none may stay open."""

import asyncio
import json
import shutil
import threading
import tomllib

import pytest

from pool.config.schema import FabricTable
from pool.control.fabric_editor import FabricEditor
from pool.errors import PoolError
from pool.node.hardware.liqid import client
from pool.node.hardware.liqid.chassis import Chassis
from tests import liqid
from tests.in_process import command_in
from tests.liqid import STEPS, Director, RuleError, at

each_step = pytest.mark.parametrize("step", STEPS)
each_moment = pytest.mark.parametrize("moment", ["before", "after"])


@pytest.fixture
def director(monkeypatch):
    monkeypatch.setenv("LIQID", liqid.CREDENTIALS)
    monkeypatch.setattr(client, "POLL_S", 0.001)
    with liqid.serving() as director:
        yield director
    assert set(director.posted) <= {*STEPS, "pool/cancel", "fabric/edit/cancel"}


@pytest.fixture
def record(tmp_path):
    return tmp_path / "fabric-edit.json"


@pytest.fixture
def attach(director, record):
    async def attach(wanted=None, **changes):
        settings = FabricTable(**tomllib.loads(director.table)["fabric"] | {"verify_tls": False} | changes)
        async with client.connect(settings) as connection:
            chassis = await Chassis.read(connection, settings.machine)
            for edit in chassis.edits_for(chassis.choose(wanted, "0x1002")):
                await FabricEditor(record).make(connection, settings, edit)

    return attach


@pytest.mark.parametrize("credentials", [liqid.CREDENTIALS + "\r\n", "liqid-key"])
async def test_a_gpu_goes_through_the_group_to_the_machine(director, attach, record, monkeypatch, credentials):
    monkeypatch.setenv("LIQID", credentials)
    await attach(" GPU1")
    assert (director.posted, director.places) == (STEPS, {"gpu0": "free", "gpu1": "machine"})
    assert not (director.edits or record.exists())


@each_step
@pytest.mark.parametrize(
    ("moment", "error"), [("before", RuleError), ("before", ConnectionError), ("after", ConnectionError)]
)
async def test_a_failure_at_any_step_leaves_no_edit_open(director, attach, record, step, moment, error):
    setattr(director, moment, at(step, error))
    with pytest.raises(PoolError, match="planted" if error is RuleError else "broke off"):
        await attach()
    setattr(director, moment, lambda _: None)
    await FabricEditor(record).cancel_leftover()
    assert not (director.edits or record.exists())
    if "machine" not in director.places.values():
        await attach()
    assert director.places == {"gpu0": "machine", "gpu1": "free"}


@each_step
@each_moment
async def test_the_next_start_cancels_the_edit_of_a_pool_that_was_killed(director, attach, record, step, moment):
    left = record.with_name("left.json")

    def die():  # The record is taken as it is now, and no later call reaches the director.
        shutil.copy(record, left)
        director.before = lambda path: at(path, ConnectionError)(path)
        raise ConnectionError

    setattr(director, moment, at(step, die))
    with pytest.raises(PoolError, match="may still be open"):
        await attach()
    director.before = director.after = lambda _: None
    assert liqid.CREDENTIALS not in left.read_text() and json.loads(left.read_text())["version"] == 1
    await FabricEditor(left).cancel_leftover()
    assert not (director.edits or left.exists())


async def test_an_attach_that_is_called_off_cancels_its_edit(director, attach, record):
    reached, released = threading.Event(), threading.Event()
    director.after = at("relate/gpu", lambda: reached.set() or released.wait(10))
    attaching = asyncio.create_task(attach())
    await asyncio.to_thread(reached.wait, 10)
    attaching.cancel()
    await asyncio.wait([attaching])
    released.set()
    assert (attaching.cancelled(), director.edits, director.places["gpu0"], record.exists()) == (
        True,
        {},
        "group",
        False,
    )


async def test_a_cancel_that_is_refused_is_not_taken_for_done(director, attach, record):
    director.before = lambda path: path in ("relate/gpu", "fabric/edit/cancel") and at(path, RuleError)(path)
    with pytest.raises(PoolError, match="keeps trying"):
        await attach()
    assert director.edits and record.exists()
    director.before = lambda _: None
    await FabricEditor(record).cancel_leftover()
    assert not (director.edits or record.exists())


@pytest.mark.parametrize("kind", ["pool", "fabric"])
async def test_someone_elses_edit_is_left_alone(director, attach, record, kind):
    director.edits[kind] = ["gpu1"]
    with pytest.raises(PoolError, match="someone else is editing"):
        await attach()
    assert (director.edits, director.posted, record.exists()) == ({kind: ["gpu1"]}, ["pool/edit"], False)


async def test_a_pending_call_is_followed_on_the_directors_own_address(director, attach):
    director.link = f"http://director.invalid{liqid.BASE}command/1"
    await attach()
    assert director.fetched.count("command/1") == 2


async def test_a_pending_call_is_followed_through_a_reading_that_breaks_off(director, attach):
    def get(path):
        answer = Director.get(director, path)
        if path == "command/1" and director.fetched.count(path) < 4:
            raise ConnectionError
        return answer

    director.link, director.get = f"{liqid.BASE}command/1", get
    await attach()
    assert director.posted == STEPS


@pytest.mark.parametrize(
    ("link", "said"),
    [("command/2", "then failed"), ("system/reboot", "no usable link"), ("a/../power/x", "no usable link")],
)
async def test_a_pending_call_that_fails_or_links_to_harm_is_an_error(director, attach, link, said):
    director.link = liqid.BASE + link
    with pytest.raises(PoolError, match=said):
        await attach()
    assert not [path for path in director.fetched if "system" in path or "power" in path]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"machine": "host-b"}, "no machine 'host-b'.*neighbour, host-a"),
        ({"credentials_env": None}, "refused the login"),
        ({"credentials_env": "UNSET"}, "credentials_env names is not set"),
        ({"wanted": "gpu7"}, "no free GPU 'gpu7'"),
        ({}, "gpu0 cannot be used: its state is offline.\ngpu1 cannot be used: it is from another vendor"),
    ],
)
async def test_what_cannot_work_is_said_before_any_edit(director, attach, changes, said):
    director.gpus["gpu0"]["device_state"], director.gpus["gpu1"]["vid"] = "offline", "0x10de"
    with pytest.raises(PoolError, match=said):
        await attach(**changes)
    assert director.posted == []


def test_pool_gpus_lists_the_free_gpus_and_outlasts_a_fabric_that_refuses(director, tmp_path, monkeypatch):
    run = command_in(tmp_path, monkeypatch)
    monkeypatch.setenv("POOL_SYSFS", str(tmp_path))
    assert run("gpus", "--json").json == {"gpus": [], "chassis_gpus": None}
    (tmp_path / "models.toml").write_text(f"{director.table}[models.a]")
    director.places["gpu0"] = "machine"
    assert run("gpus").out.splitlines()[-1].split() == ["gpu1", "1002:75a8", "active"]
    assert [gpu["name"] for gpu in run("gpus", "--json").json["chassis_gpus"]] == ["gpu1"]
    monkeypatch.setenv("LIQID", "wrong")
    assert (run("gpus").status, "refused the login" in run("gpus").err) == (0, True)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ('url = "https://d.test"', "Did you mean address?"),
        ('address = "d.test"', "use an address such as"),
        ('address = "https://root:hunter2@d.test"', "leave credentials out"),
        ('address = "http://d.test:8080"\ncredentials_env = "LIQID"', "plain http shows the password"),
        ('address = "https://d.test"\ncredentials_env = "root:hunter2"', "the name of an environment variable"),
        ('address = "https://d.test"\ncredentials = "root:hunter2"', "Did you mean credentials_env?"),
    ],
)
def test_a_mistake_in_the_table_is_explained_without_the_password(tmp_path, monkeypatch, keys, said):
    (tmp_path / "models.toml").write_text(f"[models.a]\n[fabric]\nmachine = 2\n{keys}")
    ran = command_in(tmp_path, monkeypatch)("up", "--stub", "1")
    assert (ran.status, said in ran.err, "hunter2" in ran.err) == (2, True, False)
