"""Reads a hand-written TOML file, and explains each mistake with its key, its value and the valid choices."""

import json
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from pool.config.text_file import read_text
from pool.errors import UsageError, did_you_mean

MAX_FILE_BYTES = 1 << 20
MAX_MISTAKES_SHOWN = 20
PASSWORD = re.compile(
    r"""(pass(w\w{0,12})?|pwd|credentials?|api_key)\s*[=:]|credentials_env\s*=|(://|(url|address) = )[^ @]{1,200}@""",
    re.IGNORECASE,
)

_EXPECTED = {
    "bool_type": "use true or false, without quotes",
    "int_type": "use a whole number, without quotes",
    "float_type": "use a number, without quotes",
    "string_type": "use a text in quotes",
    "list_type": 'use a list, such as ["a", "b"]',
    "dict_type": "use a table, such as { key = value }",
    "model_type": "use a table, such as { key = value }",
}


def read(path: Path, named_by: str, table_hint: str) -> dict[str, Any]:
    text = re.sub(r"\r\n?", "\n", read_text(path, MAX_FILE_BYTES, named_by))
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{path} nests brackets too deeply. No setting needs more than two levels.") from None
    except ValueError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        hint = _syntax_hint(line, error, table_hint)
        shown = "(a line that may hold a password)" if PASSWORD.search(line) else line[:200]
        raise UsageError(f"{path} is not valid TOML: {error}\n    {shown}\n{hint}") from None


def _syntax_hint(line: str, error: ValueError, table_hint: str) -> str:
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return 'Replace the curly quotes with straight ones (").'
    if hidden := next((character for character in line if not character.isprintable() and character != "\t"), None):
        return f"Remove the invisible character U+{ord(hidden):04X}, and save the file as UTF-8."
    if "twice" in str(error) or "overwrite" in str(error):
        return "Each table and each key may appear only once."
    if line.lstrip().startswith("["):
        return table_hint
    return 'A line looks like key = "text", key = 1.5, key = true or key = ["a", "b"].'


def explain(mistake: ErrorDetails) -> str:
    location, value = mistake["loc"], mistake["input"]
    if mistake["type"] == "missing":
        return f"{key(location)} is missing. Add it."
    if location[-1] == "[key]":
        return f"{key(location[:-1])} cannot be a name: {fix_for(mistake)}."
    if isinstance(value, dict) and mistake["type"] == "value_error":
        return f"{key(location)}: {fix_for(mistake)}."
    return f"{key(location)} = {show(value)}: {fix_for(mistake)}."


def unknown_key(mistake: ErrorDetails, table: type[BaseModel], hint: str = "", meant: str | None = None) -> str:
    """Returns the message for an unknown key. `hint` is shown if the key, or `meant`, resembles no valid key."""
    location, choices = mistake["loc"], table.model_fields
    hint = did_you_mean(meant or str(location[-1]), choices) or hint
    return f"{key(location)} = {show(mistake['input'])}: unknown key.{hint} The valid keys are {', '.join(choices)}."


def fix_for(mistake: ErrorDetails) -> str:
    message = mistake["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    return _EXPECTED.get(mistake["type"], message)


def mistakes(source: Path | str, found: list[str]) -> UsageError:
    count = "a mistake" if len(found) == 1 else f"{len(found)} mistakes"
    return UsageError("\n  ".join([f"{source} has {count}:", *found[:MAX_MISTAKES_SHOWN]]))


def key(location: Sequence[str | int]) -> str:
    parts = (
        f"[{part}]" if isinstance(part, int) else f".{part if re.fullmatch('[A-Za-z0-9_-]+', part) else show(part)}"
        for part in location
    )
    return "".join(parts).removeprefix(".")


def show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 120 else text[:120] + "..."
