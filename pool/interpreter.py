"""Runs the project's own modules as separate processes."""

import sys


def python_module(name: str) -> list[str]:
    """Returns the command that runs a module. -P keeps a user's own router.py or pool/ from shadowing ours."""
    return [sys.executable, "-P", "-m", name]
