"""`pool keys`, with no pool running."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from pool.cli import app
from pool.config.schema import PoolTable
from pool.errors import PoolError, UsageError
from pool.store import keys
from pool.store.key_watcher import KeyWatcher
from pool.store.ledger_writer import LedgerWriter
from router.protocol import KeySpec
from router.tenants.auth import digest_of

FORMAT_1 = """{"version": 1, "keys": [{"ends_with": "abcd", "created_at": 1.0, "revoked_at": null, "spec": {
    "name": "a", "digest": "d", "models": ["m"], "rpm": 1, "tpm": 2, "concurrency": 3, "budget_nano": 4,
    "expires_at": 5.0, "weight": 6.0, "flex": true, "always_usage": true}}]}"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("POOL_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state/keys.json"


def run(*args):
    return json.loads(CliRunner().invoke(app, ["keys", *args, "--json"], catch_exceptions=False).stdout)


def test_format_1_opens(tmp_path):
    (tmp_path / "keys.json").write_text(FORMAT_1)
    assert KeyWatcher(tmp_path / "keys.json").keys == (KeySpec("a", "d", ("m",), 1, 2, 3, 4, 5, 6, True, True),)


def test_terms_that_would_do_nothing_are_named_from_the_catalog(path, tmp_path, monkeypatch):
    (tmp_path / "models.toml").write_text("[models.gratis]\n[models.paid]\nprice.input = 1")
    monkeypatch.setenv("POOL_CONFIG", str(tmp_path / "models.toml"))
    said = CliRunner().invoke(app, ["keys", "create", "a", "--budget", "5", "--model", "payd"]).stderr
    assert "Did you mean paid?" in said and "nothing of a budget: gratis." in said


def test_a_key_is_shown_once_and_its_terms_can_change(path):
    secret = run("create", "acme", "--rpm", "5", "--model", "a, b", "--budget", "0.1", "--tier", "FLEX")["key"]
    assert secret not in path.read_text() + str(run("list")) and path.stat().st_mode & 0o777 == 0o600
    run("set", "acme", "--clear", "rpm", "--expires", "2100-01-01")
    terms = {"models": ("a", "b"), "budget_nano": 100_000_000, "expires_at": 4_102_444_800, "flex": True}
    assert KeyWatcher(path).keys == (KeySpec("acme", digest_of(secret.encode()), **terms),)
    run("revoke", "acme")
    assert KeyWatcher(path).keys == ()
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
    ],
)
def test_a_mistake_names_its_cure_and_stores_nothing(path, args, cause):
    run("create", "acme")
    before = path.read_bytes()
    with pytest.raises(UsageError, match=cause):
        run(*args)
    assert path.read_bytes() == before


def test_commands_at_once_lose_no_key(path):
    def create(name):
        with keys.editing(path) as stored:
            stored.create(name, 0)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(create, "abcdefghijklmnop"))
    assert len(KeyWatcher(path).keys) == 16


@pytest.mark.parametrize("damage", [lambda path: path.write_text("{"), lambda path: path.unlink()])
async def test_a_damaged_file_never_opens_a_running_pool(path, tmp_path, damage):
    key_watcher, ledger_writer = KeyWatcher(path), LedgerWriter(tmp_path / "ledger.db")
    assert key_watcher.access(PoolTable(), ledger_writer).keys is None
    with keys.editing(path) as stored:
        stored.create("acme", 0)
    before = key_watcher.access(PoolTable(), ledger_writer).keys
    damage(path)
    assert (key_watcher.access(PoolTable(), ledger_writer).keys, len(before), "Restore it" in key_watcher.problem) == (
        before,
        1,
        True,
    )
    await ledger_writer.close()
    path.write_text("{")
    with pytest.raises(PoolError, match="Restore"):
        KeyWatcher(path)
