"""The `pool` command, as an operator runs it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil

from pool.interpreter import python_module
from pool.node.child import Child, is_running

ROOT = Path(__file__).parent.parent


def eventually(condition, timeout_s=60):
    """Waits for other processes, which no virtual clock can hurry."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def _heed_ctrl_c():
    """A shell starts a background job, such as these tests, with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Pool:
    def __init__(self, folder, catalog=None, **env):
        self.folder = folder
        self.state = folder / ("a-state-folder-whose-path-is-too-long-for-a-socket" * 2)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("POOL_")}
        self.env = inherited | {"POOL_STATE_DIR": str(self.state), "POOL_PORT": "0", "POOL_OPS_PORT": "0"} | env
        self.process, self.key = None, "none"
        if catalog:
            (folder / "models.toml").write_text(catalog)

    def run(self, *args, timeout_s=120):
        command = [sys.executable, "-P", "-m", "pool", *args]
        return subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=timeout_s)

    def do(self, *args):
        result = self.run(*args)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def begin(self, *args, until):
        """Returns a command that is under way, once it has said this."""
        command = [sys.executable, "-P", "-m", "pool", *args]
        process = subprocess.Popen(
            command,
            env=self.env,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=_heed_ctrl_c,
        )
        assert any(until in line for line in process.stdout)
        return process

    def create_key(self, *args):
        return json.loads(self.do("keys", "create", *args, "--json"))["key"]

    def cards(self, *fields):
        return [gpu[fields[0]] if len(fields) == 1 else tuple(map(gpu.get, fields)) for gpu in self.status()["gpus"]]

    @contextlib.contextmanager
    def up(self, *args, wait_s=120):
        with (self.folder / "up.log").open("w") as log:
            command = [sys.executable, "-P", "-m", "pool", "up", *args]
            self.process = subprocess.Popen(command, env=self.env, cwd=self.folder, stdout=log, stderr=log)
        try:
            if wait_s:
                assert self.run("status", "--wait", str(wait_s), timeout_s=wait_s + 30).returncode == 0, self.output
            yield self
        finally:
            self.process.terminate()
            try:
                self.process.wait(60)
            finally:
                self.process.kill()

    @property
    def output(self):
        return (self.folder / "up.log").read_text()

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def model(self, name):
        return next(model for model in self.status()["models"] if model["name"] == name)

    def client(self):
        return openai.OpenAI(base_url=f"{self.status()['url']}/v1", api_key=self.key, max_retries=0)

    def descendants(self):
        return [each.pid for each in psutil.Process(self.process.pid).children(recursive=True)]


@contextlib.contextmanager
def stub_engine(folder, model="m-1b"):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [*python_module("pool.engines.stub"), "serve", model, "--fd", str(server.fileno())]
        engine = Child(command, folder / "engine.log", pass_fds=[server.fileno()])
        try:
            yield f"http://127.0.0.1:{server.getsockname()[1]}"
        finally:
            engine.signal(9)


def survivors(pids):
    return [pid for pid in pids if is_running(pid)]


@contextlib.contextmanager
def steady_load(pool, *models):
    """Callers who never retry. None of their requests may fail."""
    client, done = pool.client(), threading.Event()

    def call(model):
        answers = 0
        while not done.is_set():
            hello = [{"role": "user", "content": "Hello"}]
            chunks = list(client.chat.completions.create(model=model, messages=hello, stream=True))
            assert chunks[-1].choices[0].finish_reason == "stop"
            answers += 1
        return answers

    with ThreadPoolExecutor(len(models)) as threads:
        callers = [threads.submit(call, model) for model in models]
        try:
            yield
        finally:
            done.set()
        assert all(caller.result() for caller in callers)
