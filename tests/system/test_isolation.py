"""One part's trouble neither stops nor fools the rest of a running pool."""

import contextlib
import json
import os
import resource
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from pool.admin import client
from tests.running import HELLO, Pool, eventually, stub_engine, survivors

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="these tests need Linux")


class BadEngine(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            nested = b'{"data": [{"id": "deep", "x": ' + b"[" * 100_000
            self.wfile.write(nested if self.path.startswith("/deep") else bytes(9 << 20))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """It has 1,024 descriptors, no log that can be written, and two engines whose answers are unusable."""
    folder = tmp_path_factory.mktemp("isolation")
    with stub_engine(folder) as (url, _), ThreadingHTTPServer(("127.0.0.1", 0), BadEngine) as bad:
        threading.Thread(target=bad.serve_forever, args=[0.01], daemon=True).start()
        urls = {"m": url} | {name: f"http://127.0.0.1:{bad.server_port}/{name}" for name in ("deep", "huge")}
        pool = Pool(folder, "".join(f'[models.{name}]\nurls = ["{url}"]\n' for name, url in urls.items()))
        pool.key = pool.create_key("acme")
        (pool.state / "logs").mkdir()
        for name in ("router", "requests"):
            (pool.state / f"logs/{name}.log").symlink_to("/dev/full")
        with pool.up(wait_s=0):
            resource.prlimit(pool.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
            eventually(lambda: "Partly ready" in pool.output)
            yield pool
        bad.shutdown()
    assert "Traceback" not in pool.output


def answers(pool):
    return pool.client().chat.completions.create(model="m", messages=HELLO, max_tokens=1).choices


def test_an_engine_with_a_deeply_nested_or_huge_answer_is_only_not_ready(pool):
    _, deep, huge = pool.status()["urls"]
    assert (deep["ready"], huge["ready"], "over 8 MiB" in huge["detail"]) == (False, False, True)
    assert answers(pool)


def test_idle_connections_to_the_ops_port_harm_neither_it_nor_the_api(pool):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    address = urlsplit(pool.status()["ops_url"])
    with contextlib.ExitStack() as idle:
        for _ in range(1100):
            last = idle.enter_context(socket.create_connection((address.hostname, address.port)))
        last.sendall(b"GET /status HTTP/1.1\r\nhost: pool\r\n\r\n")
        assert last.recv(12) == b"HTTP/1.1 200"
        assert answers(pool) and not pool.status()["problems"]


def test_a_frozen_router_is_named_in_the_status_and_replaced_although_its_log_is_full(pool):
    os.kill(frozen := pool.status()["router_pid"], signal.SIGSTOP)
    assert "router authority process does not answer" in eventually(lambda: pool.status()["problems"])[0]
    eventually(lambda: not survivors([frozen]))
    assert answers(pool)
    eventually(lambda: not pool.status()["problems"])


def test_a_change_of_keys_that_a_suspended_pool_cannot_confirm_fails(pool, monkeypatch):
    pool.create_key("leaving")
    with monkeypatch.context() as patch:
        patch.setattr(client.AdminClient.__init__, "__defaults__", (0.1,))
        pool.process.send_signal(signal.SIGSTOP)
        try:
            revoked, created = pool.run("keys", "revoke", "leaving"), pool.run("keys", "create", "new", "--json")
        finally:
            pool.process.send_signal(signal.SIGCONT)
    assert (revoked.returncode, "has not confirmed" in revoked.stderr, revoked.stdout) == (1, True, "")
    assert (created.returncode, json.loads(created.stdout)["key"][:8]) == (1, "sk-pool-")


def test_another_user_cannot_change_the_keys(pool, monkeypatch):
    before = (pool.state / "keys.json").read_bytes()
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    result = pool.run("keys", "revoke", "acme")
    assert (result.returncode, "belongs to another user" in result.stderr) == (1, True)
    assert (pool.state / "keys.json").read_bytes() == before
