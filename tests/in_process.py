"""Runs the `pool` command in the test's own process, which saves the second that its imports take."""

import functools
import io
import json
import signal
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from typing import NamedTuple
from unittest.mock import patch

import pytest
import typer

from pool import cli

# Typer would read the signatures of all commands again for each call.
typer.main.get_command = functools.cache(typer.main.get_command)


def run_pool(*args):
    """Returns the command's exit status and output, as `subprocess.run` would."""
    argv = ["pool", *map(str, args)]
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with patch("sys.argv", argv), redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
            cli.main()
    finally:
        for number, handler in handlers.items():  # `pool stub` leaves its own installed
            signal.signal(number, handler)
    return CompletedProcess(argv, stop.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command_in(folder, monkeypatch):
    """Returns a function that runs the command, with `folder` as its working folder and its state folder."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("POOL_STATE_DIR", str(folder))

    def run(*args):
        result = run_pool(*args)
        return Ran(result.returncode, result.stdout, result.stderr)

    return run
