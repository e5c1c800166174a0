"""Reads request traces: Azure's CSV and Mooncake's JSON lines."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from pool.bench.workload import PART_TOKENS, RequestSpec
from pool.config.text_file import read_text
from pool.errors import UsageError

MAX_FILE_BYTES = 256 << 20
MAX_TOKENS = 2_000_000
MAX_TICK_S = 10.0

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_FORMS = (
    f"Use a CSV with the columns {', '.join(_COLUMNS)} (Azure), or JSON lines with timestamp in ms, input_length, "
    "output_length and optionally hash_ids (Mooncake)."
)


class _Line(msgspec.Struct):
    timestamp: float
    input_length: float
    output_length: float
    hash_ids: list[int] | None = None


def load(path: Path) -> list[RequestSpec]:
    """Returns a trace's requests in order of time, with the first at time zero."""
    text = read_text(path, MAX_FILE_BYTES, "--trace")
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip(' \t,;|"')]
    is_json = any(line.lstrip().startswith("{") for _, line in lines[:5])
    requests = sorted((_json_lines if is_json else _csv_rows)(path, lines), key=lambda request: request.at)
    if not requests:
        raise UsageError(f"{path} holds no requests. {_FORMS}")
    return list(_spread([replace(request, at=request.at - requests[0].at) for request in requests]))


def _json_lines(path: Path, lines: list[tuple[int, str]]) -> Iterator[RequestSpec]:
    decoder = msgspec.json.Decoder(_Line, strict=False)
    for number, text in lines:
        try:
            line = decoder.decode(text)
            prompt_tokens, output_tokens = _count(line.input_length), _count(line.output_length)
            if not math.isfinite(line.timestamp):
                raise ValueError("the timestamp is not a number")
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {number}: {error}. {_FORMS}") from None
        parts = tuple(line.hash_ids or ())[: math.ceil(prompt_tokens / PART_TOKENS)]
        yield RequestSpec(prompt_tokens, output_tokens, line.timestamp / 1000, parts)


def _csv_rows(path: Path, lines: list[tuple[int, str]]) -> Iterator[RequestSpec]:
    wanted = [name.lower() for name in _COLUMNS]
    for (start, (_, header)), separator in itertools.product(enumerate(lines[:20]), ",;\t|"):
        names = [re.sub(r"[\W_]", "", name).lower() for name in header.split(separator)]
        if set(wanted) <= set(names):
            return _cells(path, lines[start + 1 :], separator, list(map(names.index, wanted)))
    raise UsageError(f"{path} has no header that is known. {_FORMS}")


def _cells(path: Path, lines: list[tuple[int, str]], separator: str, columns: list[int]) -> Iterator[RequestSpec]:
    for number, line in lines:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if len(cells) <= max(columns):
                raise ValueError(f"it has {len(cells)} of the header's {max(columns) + 1} columns")
            at, prompt_tokens, output_tokens = (cells[column].strip() for column in columns)
            yield RequestSpec(_count(prompt_tokens), _count(output_tokens), _seconds(at))
        except (ValueError, csv.Error) as error:
            raise UsageError(f"{path}, line {number}: {error}. Correct or remove that line.") from None


def _count(value: str | float) -> int:
    exponent = re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", str(value))  # a spreadsheet may save 374 as 3.74E+02
    whole = re.fullmatch(r"(\d{1,9})(?:[.,]00?)?", str(float(value) if exponent else value))
    if not whole or int(whole[1]) > MAX_TOKENS:
        raise ValueError(f"{value!r:.40} is not a count of tokens: use digits alone, up to {MAX_TOKENS}")
    return max(int(whole[1]), 1)


def _seconds(text: str) -> float:
    if re.fullmatch(r"\d{1,12}([.,]\d+)?", text):
        return float(text.replace(",", "."))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r:.40} is not a time: use seconds, or the form 2023-11-16 18:15:46.68") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _spread(requests: list[RequestSpec]) -> Iterator[RequestSpec]:
    """Spreads out requests that a coarse clock gave the same timestamp, which would otherwise be a false burst."""
    ticks = [list(group) for _, group in itertools.groupby(requests, key=lambda request: request.at)]
    gap_s = 0.0
    for tick, following in itertools.zip_longest(ticks, ticks[1:]):
        gap_s = min(following[0].at - tick[0].at, MAX_TICK_S) if following else gap_s
        for index, request in enumerate(tick):
            yield replace(request, at=request.at + gap_s * index / len(tick))
