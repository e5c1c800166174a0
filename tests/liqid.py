"""A mock of a LIQID director. It keeps the rules of the mock in LIQID's SDK, and has never met a real director.

One machine and one group can be in an edit at a time, and a group's edit is refused during a machine's. A change needs
its edit, takes effect at the commit, and is dropped by a cancel. Bodies must embed the objects whole.
"""

import base64
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BASE = "/liqid/api/v2/"
CREDENTIALS = "admin:liqid-secret"
STEPS = ["pool/edit", "predevice/gpu", "pool/done", "fabric/edit", "relate/gpu", "fabric/reprogram"]
GROUPS = [{"grp_id": number, "group_name": f"group-{number}", "fabr_id": 7, "pod_id": -1} for number in (1, 2)]
COORDINATES = {"rack": 0, "shelf": 0, "node": 0}
POOL = {"grp_id": 2, "fabr_id": 7, "coordinates": COORDINATES}


class RuleError(Exception):
    pass


def require(condition, message):
    if not condition:
        raise RuleError(message)


class Director(ThreadingHTTPServer):
    """`before(path)` and `after(path)` run around each POST. They may raise RuleError or ConnectionError."""

    def __init__(self, gpus):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.machines = [
            {"mach_id": 1, "mach_name": "neighbour", "grp_id": 1, "p2p": "on"},
            {"mach_id": 2, "mach_name": "host-a", "grp_id": 2, "p2p": "on", "unknown_field": [1]},
        ]
        self.gpus = {
            f"gpu{it}": {"name": f"gpu{it}", "vid": "0x1002", "did": "0x75a8", "device_state": "active", "flags": "0x1"}
            for it in range(gpus)
        }
        self.places = dict.fromkeys(self.gpus, "free")  # free, group, machine or neighbour
        self.edits = {}  # The GPUs that each open edit would move, by "pool" or "fabric".
        self.posted, self.fetched, self.link = [], [], None
        self.before = self.after = self.on_attached = lambda _: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.table = f'[fabric]\naddress = "{self.url}"\nmachine = "host-a"\ncredentials_env = "LIQID"\n'

    def get(self, path):
        self.fetched.append(path)
        pooled = [name for name, place in self.places.items() if place != "free"]
        answers = {
            "machine": self.machines,
            "group": GROUPS,
            "coordinates": [COORDINATES],
            "status/gpu?filter=false": list(self.gpus.values()),
            "status/gpu?filter=true": [it for name, it in self.gpus.items() if name not in pooled],
            "predevice?grp_id=2&dev_type=gpu": [
                {"name": name, "mach_id": "2" if self.places[name] == "machine" else "n/a"}
                for name in pooled
                if self.places[name] != "neighbour"
            ],
            "command/1": [{"command_execution_state": "Pending" if self.fetched.count(path) % 2 else "SUCCESS"}],
            "command/2": [{"command_execution_state": "FAILURE"}],
        }
        require(path in answers, f"no such path: {path}")
        return answers[path]

    def post(self, path, body):
        self.posted.append(path)
        self.before(path)
        kind = "pool" if path.startswith(("pool/", "predevice/")) else "fabric"
        if path in ("predevice/gpu", "relate/gpu"):
            self._change(kind, body)
        else:
            require(body == (POOL if kind == "pool" else self.machines[1]), "the body is not the object as it was read")
            self._open(kind) if path in ("pool/edit", "fabric/edit") else self._close(kind, path)
        self.after(path)

    def _open(self, kind):
        require(kind not in self.edits and "fabric" not in self.edits, "another edit is open")
        self.edits[kind] = []

    def _change(self, kind, body):
        require(kind in self.edits, "not in edit mode")
        require(kind == "pool" or body["machine"] == self.machines[1], "wrong machine")
        relator = body if kind == "pool" else body["groupDeviceRelator"]
        name = relator["deviceStatus"]["name"]
        require(relator == {"deviceStatus": self.gpus[name], "group": GROUPS[1]}, "wrong device or group")
        require(self.places[name] == ("free" if kind == "pool" else "group"), "the device is not free")
        self.edits[kind].append(name)

    def _close(self, kind, path):
        require(path in ("pool/done", "pool/cancel", "fabric/reprogram", "fabric/edit/cancel"), "no such call")
        require(kind in self.edits, "not in edit mode")
        for name in self.edits.pop(kind) * ("cancel" not in path):
            self.places[name] = "group" if kind == "pool" else "machine"
            if kind == "fabric":
                self.on_attached(name)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(lambda path: (200, self.server.get(path)))

    def do_POST(self):
        def post(path):
            self.server.post(path, body)
            link = self.server.link if path == "fabric/reprogram" else None
            return (202, [{"links": [{"href": link}]}]) if link else (200, [body])

        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self._answer(post)

    def _answer(self, handle):
        basic = f"Basic {base64.b64encode(CREDENTIALS.encode()).decode()}"
        with suppress(ConnectionError):
            try:
                is_known = self.headers["authorization"] == basic or self.headers["x-api-key"] == "liqid-key"
                status, data = handle(self.path.removeprefix(BASE)) if is_known else (401, None)
                response = {"code": 0, "data": data, "errors": None}
            except RuleError as error:  # LIQID's SDK judges by the body, and not by the status.
                status, response = 200, {"code": 1, "data": None, "errors": [{"code": 1, "message": str(error)}]}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"response": response}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(gpus=2):
    with Director(gpus) as director:
        threading.Thread(target=director.serve_forever, args=[0.01], daemon=True).start()
        yield director
        director.shutdown()


def at(step, action):
    """Returns a hook for `before` or `after` that acts at one step. An exception's class is raised."""

    def hook(path):
        if path == step:
            if isinstance(action, type):
                raise action("planted")
            action()

    return hook
