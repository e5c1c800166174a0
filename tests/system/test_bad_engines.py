"""A whole pool over two engines at URLs, of which one passes its health check and fails every request."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import pytest

from tests.running import HELLO, Pool, eventually, stub_engine


class FailingEngine(BaseHTTPRequestHandler):
    bodies = []  # noqa: RUF012

    def do_GET(self):
        self._answer(200)

    def do_POST(self):
        self.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self._answer(502)

    def log_message(self, *_):
        pass

    def _answer(self, status):
        self.send_response(status)
        self.end_headers()


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad-engines")
    with stub_engine(folder) as (good, _), ThreadingHTTPServer(("127.0.0.1", 0), FailingEngine) as bad:
        threading.Thread(target=bad.serve_forever, args=[0.01], daemon=True).start()
        urls = json.dumps([f"http://127.0.0.1:{bad.server_port}", good])
        settings = f'urls = {urls}\naliases = ["large", "claude-*"]\nomit_fields = [" Cache_Salt"]'
        pool = Pool(folder, f"[pool]\nlist_aliases = true\n[models.m]\n{settings}")
        pool.key = pool.create_key("acme")
        with pool.up():
            yield pool
        bad.shutdown()


def test_no_request_fails_and_the_operator_sees_which_engine_is_bad(pool):
    client = pool.client()

    def ask():
        assert client.chat.completions.create(model="claude-opus-5", messages=HELLO, max_tokens=1).model == "m"

    eventually(lambda: ask() or "502 to a test request" in pool.status()["urls"][0]["detail"])
    status = pool.status()
    assert [(it["circuit"], it["ready"]) for it in status["urls"]] == [("open", False), ("closed", True)]
    assert "circuit open: it answers 502" in pool.do("status")
    with urlopen(f"{status['ops_url']}/metrics") as response:
        lines = response.read().decode().splitlines()
    metrics = {name: float(value) for name, value in (it.rsplit(" ", 1) for it in lines if it.startswith("pool_"))}
    labels = f'gen_ai_request_model="m",pool_replica="{status["replicas"][0]["label"]}"'
    assert metrics[f'pool_replica_circuit{{{labels},pool_state="open"}}'] == 1
    assert (
        metrics[f"pool_replica_faults_total{{{labels}}}"] == metrics['pool_retries_total{gen_ai_request_model="m"}'] > 0
    )
    assert not any("cache_salt" in body for body in FailingEngine.bodies)
    assert "m leaves out cache_salt, so all API keys share its prefix cache" in pool.output


def test_aliases_can_be_listed_as_models(pool):
    assert [model.id for model in pool.client().models.list()] == ["m", "large"]
