"""deploy/nginx.conf under real nginx, in front of a real pool."""

import contextlib
import http.client
import json
import os
import queue
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from pool.node.child import Child
from router.body.reader import MAX_BODY_BYTES
from tests.running import ROOT, Pool, eventually

NGINX = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
PATIENCE_S = 10  # under the router's 15 s between keep-alive comments

pytestmark = pytest.mark.skipif(
    not (NGINX and shutil.which("openssl")), reason="needs nginx and openssl: apt install nginx-light openssl"
)


class Engine(BaseHTTPRequestHandler):
    """Unlike the stub, it can stop after one token until a test lets it go on, so that no test depends on speed."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "m"}]}')

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.send_event(choices=[{"index": 0, "delta": {"content": "first"}}])
        if request.get("hold"):
            go_on = threading.Event()
            self.server.held.put((go_on, self.connection))
            go_on.wait(60)
        with contextlib.suppress(ConnectionError):
            text = f"last, after {len(request.get('padding', ''))} bytes"
            self.send_event(choices=[{"index": 0, "delta": {"content": text}, "finish_reason": "stop"}])
            self.send_event(choices=[], usage={"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3})
            self.wfile.write(b"data: [DONE]\n\n")

    def send_event(self, **fields):
        self.wfile.write(b"data: %b\n\n" % json.dumps(fields, separators=(",", ":")).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        server.held = queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def pool(engine, tmp_path_factory):
    catalog = (
        f'[pool]\ndrain_s = 1\n[sla]\nenforce = false\n[models.m]\nurls = ["http://127.0.0.1:{engine.server_port}"]'
    )
    with Pool(tmp_path_factory.mktemp("pool"), catalog, POOL_SYSFS="/nowhere").up() as pool:
        yield pool


@pytest.fixture(scope="module")
def connect(pool, tmp_path_factory):
    with nginx(tmp_path_factory.mktemp("nginx"), urlsplit(pool.status()["url"]).port) as connect:
        yield connect


@contextlib.contextmanager
def nginx(folder, pool_port):
    """The shipped file with other ports and paths. Yields a function that makes a client's connection."""
    make_certificate = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=pool "
        "-addext subjectAltName=IP:127.0.0.1 -keyout privkey.pem -out fullchain.pem"
    )
    subprocess.run(make_certificate.split(), cwd=folder, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    # nginx makes these folders at its start, by default where only root may.
    temp = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    text = (ROOT / "deploy/nginx.conf").read_text()
    for shipped, ours in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "127.0.0.1:8000": f"127.0.0.1:{pool_port}",
        "/etc/ssl/gpu-pool/": "",
        "/var/log/nginx/": "",
        "/run/": "",
        "\nhttp {": "\nhttp {" + temp,
    }.items():
        assert shipped in text
        text = text.replace(shipped, ours)
    (folder / "nginx.conf").write_text(text)

    log = folder / "error.log"
    server = Child.start([NGINX, "-p", str(folder), "-c", "nginx.conf", "-g", "daemon off;"], log)
    trust = ssl.create_default_context(cafile=folder / "fullchain.pem")
    with contextlib.ExitStack() as stack:
        stack.callback(server.exited.result, PATIENCE_S)
        stack.callback(server.signal, signal.SIGTERM)
        eventually(lambda: (folder / "nginx.pid").exists() or server.exited.done())  # written once it listens
        assert not server.exited.done(), log.read_text()

        def connect(**options):
            client = http.client.HTTPSConnection("127.0.0.1", port, timeout=PATIENCE_S, context=trust, **options)
            stack.callback(client.close)
            return client

        yield connect


def chat(client, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "stream": True} | fields
    client.request("POST", "/v1/chat/completions", json.dumps(body), {"content-type": "application/json"})
    return client.getresponse()


def refusal(response):
    return response.status, response.headers["content-type"], json.load(response)["error"]["code"]


def test_a_token_arrives_with_the_pools_headers_before_the_next_is_generated(connect, engine):
    response = chat(connect(), hold=True)
    assert b"first" in response.readline()
    assert response.headers["x-request-id"] and response.headers["x-pool-replica"] == "url-1"
    go_on, _ = engine.held.get(timeout=PATIENCE_S)
    go_on.set()
    rest = response.read()
    assert b"last" in rest and rest.endswith(b"data: [DONE]\n\n")


def test_a_client_that_hangs_up_frees_its_slot_and_its_engine(connect, engine, pool):
    client = connect()
    assert b"first" in chat(client, hold=True).readline()
    go_on, to_router = engine.held.get(timeout=PATIENCE_S)
    assert pool.model("m")["in_flight"] == 1
    client.close()
    to_router.settimeout(PATIENCE_S)
    assert to_router.recv(1) == b""
    eventually(lambda: pool.model("m")["in_flight"] == 0, PATIENCE_S)
    go_on.set()


def test_a_body_just_under_the_routers_limit_reaches_the_engine(connect):
    size = MAX_BODY_BYTES - 1000
    assert b"after %d bytes" % size in chat(connect(), padding="x" * size).read()


def test_errors_are_the_routers_own_even_for_a_body_over_the_limit(connect):
    assert refusal(chat(connect(), model="typo")) == (404, "application/json", "model_not_found")
    assert refusal(chat(connect(), padding="x" * MAX_BODY_BYTES)) == (413, "application/json", "request_too_large")


def test_the_ops_ports_status_is_not_served(connect):
    client = connect()
    client.request("GET", "/status")
    assert refusal(client.getresponse()) == (404, "application/json", "route_not_found")


def test_an_address_that_is_not_listed_is_refused(connect):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.2", 0))
        except OSError:
            pytest.skip("this system has one loopback address")
    assert chat(connect(source_address=("127.0.0.2", 0))).status == 403


def test_a_stopped_pool_is_an_error_that_clients_can_read(tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with nginx(tmp_path, not_listening.getsockname()[1]) as connect:
            assert refusal(chat(connect())) == (502, "application/json", "pool_unreachable")
