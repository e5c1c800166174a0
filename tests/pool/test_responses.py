"""The store of responses: its bounds, and what reaches the disk."""

import hashlib

import pytest

from pool.config.schema import PoolTable
from pool.store.ledger import DAY_S
from pool.store.response_tables import ResponseTables
from pool.store.responses import ResponseStore
from router.questions import DeleteResponse, FindItems, FindResponse, Item, Keep


def item(text):
    return Item(text[:20], hashlib.sha256(text.encode()).hexdigest(), text.encode())


def keep(response_id, *texts, owner="a"):
    return Keep(owner, response_id, b"{}", item("{}"), list(map(item, texts)), [item(f"answer {response_id}")], [])


def test_a_conversation_takes_the_room_of_one_copy_and_outlives_its_first_turns():
    tables, texts = ResponseTables.in_memory(), [f"{n} " * 2000 for n in range(100)]
    for turn in range(100):
        tables.add(keep(str(turn), *texts[: turn + 1]), 0, max_bytes=700_000)
    assert tables.find("a", "0", True) is None and tables.find("a", "99", True) == keep("99", *texts)
    assert len(tables.image()) < 1_100_000


def test_a_key_that_floods_the_store_pushes_out_only_its_own_responses():
    tables = ResponseTables.in_memory()
    tables.add(keep("modest", "Hi", owner="b"), 0, 100_000)
    for n in range(300):
        tables.add(keep(str(n), f"{n} " * 1000), 0, 100_000)
    assert tables.find("b", "modest", True) and tables.find("a", "299", True) and not tables.find("a", "0", True)
    assert len(tables.image()) < 200_000


def test_no_key_finds_or_deletes_what_another_stored():
    (tables := ResponseTables.in_memory()).add(keep("r", "secret"), 0, 10**6)
    assert (tables.find("b", "r", True), tables.find_items("b", ["secret"]), tables.delete("b", "r")) == (
        None,
        [],
        False,
    )
    assert tables.find_items("a", ["secret", "unknown"]) == [item("secret")]


@pytest.fixture
async def store(tmp_path):
    now = {"settings": PoolTable()}
    store = ResponseStore(tmp_path / "responses.db", lambda: now["settings"])
    store.configure = lambda **settings: now.update(settings=PoolTable(**settings))
    yield store
    await store.close()


async def has(store, response_id):
    return (await store.answer(FindResponse("a", response_id, True)))[1]


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


async def test_prompts_are_on_the_disk_only_while_the_operator_says_so(store, tmp_path):
    store.keep(keep("1", "first secret"))
    assert await has(store, "1") and on_disk(tmp_path) == b""
    store.configure(keep_responses_days=1)
    store.keep(keep("2", "second secret"))
    assert await store.answer(DeleteResponse("a", "2")) == (True, True)
    assert b"first secret" in on_disk(tmp_path) and b"second secret" not in on_disk(tmp_path)
    restarted = ResponseStore(tmp_path / "responses.db", lambda: PoolTable(keep_responses_days=1))
    assert await has(restarted, "1")
    await restarted.close()
    store.configure()
    assert await has(store, "1") and on_disk(tmp_path) == b""


async def test_responses_expire_with_their_items(store, monkeypatch):
    store.configure(keep_responses_days=2)
    monkeypatch.setattr("pool.store.responses.time.time", lambda: 0)
    store.keep(keep("1", "Hi"))
    await store.prune(2 * DAY_S - 1)
    assert await has(store, "1")
    await store.prune(2 * DAY_S + 1)
    assert not await has(store, "1") and await store.answer(FindItems("a", ["Hi"])) == ([], False)


async def test_a_damaged_file_is_a_problem_and_no_crash(store, tmp_path):
    (tmp_path / "responses.db").write_text("not a database, but long enough to be read as one" * 9)
    store.configure(keep_responses_days=1)
    store.keep(keep("1", "Hi"))
    await store.prune(0)
    assert "responses.db away" in store.problem
