"""A small fake Hugging Face Hub on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STALL_AT = 15_000_000  # a download pauses at this byte until the server's `flowing` event is set
TOKEN = "hf_accepted"
COMMITS = {"main": "c" * 40, "v1": "1" * 40}
CONFIG = json.dumps({"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}).encode()
_SMALL = {"config.json": CONFIG, "tokenizer.json": b"{}", "model.safetensors": b"w" * 5000}
# A number in place of a file's content is the size of a file too large to keep in memory.
REPOSITORIES = {
    "org/small": _SMALL | {"pytorch_model.bin": b"again", "original/model.safetensors": b"and again"},
    "org/gated": _SMALL,
    "org/huge": _SMALL | {"model.safetensors": 450 * 10**9},
    "org/large": _SMALL | {"model.safetensors": 70 * 10**9},
    "org/long": _SMALL | {"model.safetensors": bytes(range(251)) * 120_000},  # over twice STALL_AT
    "org/small@v1": _SMALL | {"model.safetensors": b"old" * 1000},  # a tag; every other repository has only main
    "org/embedder": _SMALL | {"modules.json": b'[{"type": "sentence_transformers.models.Pooling"}]'},
    "org/gguf": {"config.json": CONFIG, "model.gguf": b"w"},
}


def _size(content):
    return content if isinstance(content, int) else len(content)


def _etag(content):
    return hashlib.sha256(content if isinstance(content, bytes) else b"%d" % content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, org, name, action, revision, *file = [*path.split("/"), "", "", ""][: max(5, path.count("/") + 1)]
        revision = next((tag for tag, commit in COMMITS.items() if commit == revision), revision)
        files = REPOSITORIES.get(f"{org}/{name}" if revision == "main" else f"{org}/{name}@{revision}")
        self.server.asked.append((self.command, self.path))
        if files is None:
            missing = "Revision" if f"{org}/{name}" in REPOSITORIES else "Repo"
            self._send(404, headers={"x-error-code": f"{missing}NotFound"})
        elif action == "tree":
            tree = [{"type": "file", "oid": _etag(it), "path": each, "size": _size(it)} for each, it in files.items()]
            self._send(200, json.dumps(tree).encode())
        elif name == "gated" and self.headers["authorization"] != f"Bearer {TOKEN}":
            self._send(401, headers={"x-error-code": "GatedRepo"})
        elif "/".join(file) not in files:
            self._send(404, headers={"x-error-code": "EntryNotFound"})
        else:
            content = files["/".join(file)]
            headers = {"x-repo-commit": COMMITS[revision], "etag": _etag(content)}
            if wanted := self.headers["range"]:
                start = int(wanted.removeprefix("bytes=").partition("-")[0])
                self.server.resumed_at.append(start)
                self._send(206, content[start:], headers)
            else:
                self._send(200, content, headers)

    def do_HEAD(self):
        self.do_GET()

    def _send(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"content-length": str(_size(content)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:STALL_AT])
            if content[STALL_AT:] and self.server.flowing.wait(60):
                with suppress(ConnectionError):
                    self.wfile.write(content[STALL_AT:])

    def log_message(self, *_):
        pass


@contextmanager
def serving(home):
    """Yields the server. Its `env` points the Hub's client at it, and its `asked` lists the requests received."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.asked, server.resumed_at, server.flowing = [], [], threading.Event()
        server.flowing.set()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.flowing.set()
        server.shutdown()
