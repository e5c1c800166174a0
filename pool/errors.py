"""Errors that are shown to the user. Each message names the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class PoolError(Exception):
    exit_status = 1


class UsageError(PoolError):
    """A mistake in the command line or the configuration."""

    exit_status = 2


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
