"""`pool keys`, with no pool running."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from pool.cli import app
from pool.config.schema import PoolTable
from pool.errors import PoolError, UsageError
from pool.store import audit
from pool.store.audit import Actor
from pool.store.folder import StateFolder
from pool.store.key_editor import KeyEditor
from pool.store.key_terms import Terms
from pool.store.key_watcher import KeyWatcher
from pool.store.ledger_writer import LedgerWriter
from router.errors import ApiError
from router.protocol import KeySpec, Outcome, Record
from router.tenants.auth import Authenticator, digest_of

FORMAT_1 = """{"version": 1, "keys": [{"ends_with": "abcd", "created_at": 1.0, "revoked_at": null, "spec": {
    "name": "a", "digest": "d", "models": ["m"], "rpm": 1, "tpm": 2, "concurrency": 3, "budget_nano": 4,
    "expires_at": 5.0, "weight": 6.0, "flex": true, "always_usage": true}}]}"""
NO_KEY = '{"version": 1, "keys": []}'


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("POOL_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state/keys.json"


def watch(path):
    return KeyWatcher(path, LedgerWriter(path.with_name("ledger.db")))


def run(*args):
    return json.loads(CliRunner().invoke(app, ["keys", *args, "--json"], catch_exceptions=False).stdout)


def test_format_1_opens(tmp_path):
    (tmp_path / "keys.json").write_text(FORMAT_1)
    assert watch(tmp_path / "keys.json").keys == (KeySpec("a", "d", ("m",), 1, 2, 3, 4, 5, 6, True, True),)


def test_terms_that_would_do_nothing_are_named_from_the_catalog(path, tmp_path, monkeypatch):
    (tmp_path / "models.toml").write_text("[models.gratis]\n[models.paid]\nprice.input = 1")
    monkeypatch.setenv("POOL_CONFIG", str(tmp_path / "models.toml"))
    said = CliRunner().invoke(app, ["keys", "create", "a", "--budget", "5", "--model", "payd"]).stderr
    assert "Did you mean paid?" in said and "no budget or credit: gratis." in said


def test_a_key_is_shown_once_and_its_terms_can_change(path):
    secret = run("create", "acme", "--rpm", "5", "--model", "a, b", "--budget", "0.1", "--tier", "FLEX")["key"]
    assert secret not in path.read_text() + str(run("list")) and path.stat().st_mode & 0o777 == 0o600
    assert json.loads(path.read_text())["version"] == 1  # so that a running pool of the last release still obeys it
    run("set", "acme", "--clear", "rpm", "--expires", "2100-01-01")
    terms = {"models": ("a", "b"), "budget_nano": 100_000_000, "expires_at": 4_102_444_800, "flex": True}
    assert watch(path).keys == (KeySpec("acme", digest_of(secret.encode()), **terms),)
    run("revoke", "acme")
    assert watch(path).keys == ()
    assert run("create", "acme")["key"] != secret
    assert [each["state"] for each in run("list")["keys"]] == ["revoked", "live"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["create", "acme"], "already"),
        (["create", "a\nb"], "printable"),
        (["create", "b", "--expires", "2020-01-01"], "has passed"),
        (["create", "b", "--expires", "soon"], "30d"),
        (["create", "b", "--model", "a,"], "empty"),
        (["revoke", "acne"], "Did you mean acme"),
        (["revoke", "sk-pool-123"], "by that name"),
        (["set", "acme", "--clear", "all"], "one of rpm"),
        (["rotate", "acme", "--overlap", "24"], "--overlap: '24' is not a duration"),
        (["credit", "acme", "0"], "USD"),
        (["credit", "acme", "nan"], "finite"),
    ],
)
def test_a_mistake_names_its_fix_and_stores_nothing(path, args, cause):
    run("create", "acme")
    before = path.read_bytes()
    with pytest.raises(UsageError, match=cause):
        run(*args)
    assert path.read_bytes() == before


def test_commands_at_once_lose_no_key(path):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(create, [path] * 16, "abcdefghijklmnop"))
    assert len(watch(path).keys) == 16


def create(path, name="acme"):
    KeyEditor(StateFolder(path.parent), Actor("test", "command"), lambda: None).create(name, Terms())


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_text("{"), lambda path: path.write_text(NO_KEY), lambda path: path.unlink()]
)
async def test_a_damaged_file_never_opens_a_running_pool(path, damage, caplog):
    key_watcher = watch(path)
    assert (key_watcher.access(PoolTable(), 0).keys, key_watcher.problem) == (None, "")
    create(path)
    await asyncio.gather(key_watcher.refresh(), key_watcher.refresh())
    (acme,), backup = key_watcher.access(PoolTable(), 0).keys, path.read_bytes()
    damage(path)
    await asyncio.gather(key_watcher.refresh(), key_watcher.refresh())
    assert key_watcher.access(PoolTable(), 0).keys == (acme,)
    assert "Restore it" in key_watcher.problem and caplog.text.count("Restore it") == 1
    path.write_bytes(backup)
    await key_watcher.refresh()
    assert key_watcher.problem == ""


def test_a_damaged_file_stops_the_start(path):
    create(path)
    path.write_text("{")
    with pytest.raises(PoolError, match="Restore"):
        watch(path)


@pytest.mark.parametrize(
    ("used_key", "contents", "cause"),
    [("acme", None, "is missing"), ("acme", NO_KEY, "holds no key"), ("", NO_KEY, "holds no key"), ("", None, "")],
)
async def test_a_pool_that_lost_its_keys_says_that_it_is_open(path, caplog, used_key, contents, cause):
    path.parent.mkdir()
    ledger_writer = LedgerWriter(path.with_name("ledger.db"))
    ledger_writer.note([Record("1", Outcome.COMPLETED, key=used_key)])
    await ledger_writer.close()
    if contents:
        path.write_text(contents)
    key_watcher = watch(path)
    await key_watcher.refresh()
    assert cause in key_watcher.problem and ("The pool is open" in key_watcher.problem) == bool(cause)
    assert [each.levelname for each in caplog.records] == ["ERROR"] * bool(cause)
    create(path)
    await key_watcher.refresh()
    assert (key_watcher.problem, len(key_watcher.keys)) == ("", 1)


def test_a_rotation_keeps_the_terms_and_each_old_secret_lasts_no_longer_than_the_last_overlap(path):
    secrets = [run("create", "acme", "--budget", "5", "--credit", "2")["key"]]
    secrets += [run("rotate", "acme", "--overlap", overlap)["key"] for overlap in ("7d", "1h")]
    (auth := Authenticator()).apply(watch(path).access(PoolTable(), 0))

    def key_of(secret, after_s):
        with suppress(ApiError):
            return auth.identify([(b"x-api-key", secret.encode())], time.time() + after_s)

    assert [key_of(it, 3500).budget_nano for it in secrets] == [5 * 10**9] * 3
    assert [bool(key_of(it, 3700)) for it in secrets] == [False, False, True]
    assert run("list")["keys"][0] | {"credit_usd": 2, "ends_with": secrets[-1][-4:]} == run("list")["keys"][0]
    run("rotate", "acme")
    assert (len(watch(path).keys[0].secrets), json.loads(path.read_text())["version"]) == (1, 2)


async def test_credit_counts_from_its_first_top_up_and_stays_with_the_name(path):
    async def spend(usd):
        writer = LedgerWriter(path.with_name("ledger.db"))
        writer.note([Record(str(usd), Outcome.COMPLETED, key="acme", cost_nano=usd * 10**9)])
        await writer.close()

    run("create", "acme")
    await spend(7)
    assert [run("credit", "acme", "10", "--id", "p1")["credit_usd"] for _ in range(2)] == [10, 10]
    await spend(12)
    run("revoke", "acme")
    assert run("create", "acme")["credit_usd"] == run("credit", "acme", "10", "--id", "p1")["credit_usd"] == -2
    path.with_name("ledger.db").unlink()
    assert run("credit", "acme", "5")["credit_usd"] == 3
    assert [run("set", "acme", *it)["credit_usd"] for it in (["--credit", "1"], ["--clear", "credit"])] == [1, None]


def test_no_change_is_made_that_cannot_be_recorded_and_a_torn_line_costs_no_other(path, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "ada")
    run("create", "acme")
    (log := path.with_name("audit.jsonl")).write_bytes(log.read_bytes() + b'{"version": 1, "at')
    run("set", "acme", "--rpm", "5")
    assert [(it.actor, it.action, it.details) for it in audit.read(log, 9)] == [
        ("ada", "key.create", {}),
        ("ada", "key.set", {"rpm": 5}),
    ]
    log.unlink()
    log.mkdir()
    with pytest.raises(PoolError, match=r"audit\.jsonl"):
        run("set", "acme", "--rpm", "6")
    assert watch(path).keys[0].rpm == 5
