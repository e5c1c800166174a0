"""Runs a pool in processes of its own, and drives it as an operator would."""

import contextlib
import importlib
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
from unittest.mock import patch

import openai
import psutil

from pool.interpreter import python_module
from pool.node.child import Child, is_running
from tests.in_process import run_pool

ROOT = Path(__file__).parent.parent
HELLO = [{"role": "user", "content": "Hello"}]
WITHOUT_RAY = str(ROOT / "tests/without_ray.py")


def eventually(condition, timeout_s=60):
    """Waits for other processes, which no virtual clock can hurry."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def anthropic_sdk():
    """Imports it only in the test processes that use it, because that takes two seconds."""
    return importlib.import_module("anthropic")


def _heed_ctrl_c():
    """A shell starts a background job, such as these tests, with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Pool:
    def __init__(self, folder, catalog=None, ray=False, **env):
        self.folder, self.ray = folder, ray
        self.state = folder / ("a-state-folder-whose-path-is-too-long-for-a-socket" * 2)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("POOL_")}
        self.env = inherited | {"POOL_STATE_DIR": str(self.state), "POOL_PORT": "0", "POOL_OPS_PORT": "0"} | env
        self.process, self.key = None, "none"
        if catalog:
            (folder / "models.toml").write_text(catalog)

    def run(self, *args):
        """Runs a command in the test's own process, which is quick. `spawn` gives it a process of its own."""
        with patch.dict(os.environ, self.env, clear=True), contextlib.chdir(self.folder):
            return run_pool(*args)

    def spawn(self, *args, timeout_s=120):
        command = [*python_module("pool"), *args]
        return subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=timeout_s)

    def do(self, *args):
        result = self.run(*args)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def begin(self, *args, until):
        """Starts a command, and returns its process once its output has said this."""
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

    def gpus(self, *fields):
        return [gpu[fields[0]] if len(fields) == 1 else tuple(map(gpu.get, fields)) for gpu in self.status()["gpus"]]

    @contextlib.contextmanager
    def up(self, *args, wait_s=120):
        with (self.folder / "up.log").open("w") as log:
            command = [*(python_module("pool") if self.ray else [sys.executable, "-P", WITHOUT_RAY]), "up", *args]
            self.process = subprocess.Popen(command, env=self.env, cwd=self.folder, stdout=log, stderr=log)
        try:
            if wait_s:
                assert self.run("status", "--wait", str(wait_s)).returncode == 0, self.output
            yield self
        finally:
            self.process.terminate()
            try:
                self.process.wait(60)
            finally:
                self.process.kill()

    def allow_engines(self, starts):
        """Holds back every start of an engine beyond this many. A pool with Ray ignores it."""
        (self.folder / "allowed-engines").write_text(str(starts))

    def until_ready(self):
        eventually(lambda: self.status()["ready"], 120)

    @property
    def output(self):
        return (self.folder / "up.log").read_text()

    def status(self):
        return json.loads(self.do("status", "--json"))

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
        engine = Child.start(command, folder / "engine.log", pass_fds=[server.fileno()])
        try:
            yield f"http://127.0.0.1:{server.getsockname()[1]}", engine
        finally:
            engine.signal(9)


def stream_of(client, model, tokens):
    """Returns a stream of that many tokens, once it has begun."""
    fields = {"max_tokens": tokens, "extra_body": {"ignore_eos": True}}
    next(stream := client.chat.completions.create(model=model, messages=HELLO, stream=True, **fields))
    return stream


def survivors(pids):
    return [pid for pid in pids if is_running(pid)]


@contextlib.contextmanager
def steady_load(pool, *models):
    """Sends requests that are never retried. None of their requests may fail."""
    client, done = pool.client(), threading.Event()

    def call(model):
        answers = 0
        while not done.is_set():
            chunks = list(client.chat.completions.create(model=model, messages=HELLO, stream=True))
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
