"""Generates a small JSON value that satisfies a JSON Schema. docs/stub.md lists the keywords that are ignored."""

import contextlib
import json
import math
import uuid
from collections.abc import Callable
from datetime import date, timedelta
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

from pool.engines.stub import patterns
from pool.engines.stub.requests import EngineError

MAX_SIZE = 50_000  # counts values and characters, including those of failed attempts
FAR = 2**53  # used in place of a missing bound

Schema = dict[str, Any]
Refs = frozenset[str]  # the $refs being expanded, tracked to detect and avoid recursion


def _day(variant: int) -> date:
    return date(2025, 1, 1) + timedelta(variant)


_FORMATS: dict[str, Callable[[int], str]] = {
    "date": lambda n: f"{_day(n)}",
    "date-time": lambda n: f"{_day(n)}T12:00:00Z",
    "time": lambda n: f"12:{n // 60 % 60:02}:{n % 60:02}Z",
    "duration": lambda n: f"P{n + 1}D",
    "email": lambda n: f"stub{n or ''}@example.com",
    "hostname": lambda n: f"stub{n or ''}.example.com",
    "uri": lambda n: f"https://example.com/{n or ''}",
    "ipv4": lambda n: f"192.0.2.{(n + 1) % 256}",
    "ipv6": lambda n: f"2001:db8::{n + 1:x}",
    "uuid": lambda n: str(uuid.UUID(int=n, version=4)),
    "uuid4": lambda n: str(uuid.UUID(int=n, version=4)),
}
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "minimum": "number"}


class _NoValueError(Exception):
    pass


def json_for(schema: Schema | str | None) -> str:
    try:
        root = (json.loads(schema) if isinstance(schema, str) else schema) or {"type": "object"}
        return json.dumps(_Examples(root).value(root, 0, frozenset()))
    except _NoValueError as error:
        raise EngineError(f"The stub finds no value for this JSON schema: {error}.") from None
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError) as error:
        raise EngineError(f"Invalid JSON schema: {error!r}") from None


class _Examples:
    """Generates values for a schema. Each `variant` number gives a different value if possible, for uniqueItems."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._size = 0

    def value(self, given: Schema | bool, variant: int, refs: Refs) -> Any:
        schema, refs = self._flat(given, refs)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return schema["enum"][variant % len(schema["enum"])]
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                options = schema.pop(keyword)
                return self._first([{"allOf": [schema, option]} for option in options], variant, refs)
        match schema.get("type") or next((kind for key, kind in _IMPLIED_TYPES.items() if key in schema), "string"):
            case list(kinds):
                return self._first([schema | {"type": kind} for kind in kinds], variant, refs)
            case "object":
                return self._object(schema, variant, refs, in_full=given is self._root and not schema.get("required"))
            case "array":
                return self._array(schema, variant, refs)
            case "integer" | "number":
                return _number(schema, variant)
            case "boolean":
                return variant % 2 == 0
            case "null":
                return None
        self._spend(schema.get("minLength", 0))
        self._spend(len(text := _string(schema, variant)))
        return text

    def _spend(self, size: int) -> None:
        self._size += max(size, 0)
        if self._size > MAX_SIZE:
            raise EngineError(f"The stub makes at most {MAX_SIZE:,} values and characters for one JSON schema.")

    def _flat(self, given: Schema | bool, refs: Refs) -> tuple[Schema, Refs]:
        """Returns a copy of the schema with its $ref and allOf merged in."""
        self._spend(1)
        if given is False:
            raise _NoValueError("a required part allows nothing")
        schema = {} if given is True else dict(given)
        parts = list(schema.pop("allOf", ()))
        if ref := schema.pop("$ref", None):
            if ref in refs:
                raise _NoValueError(f"{ref} requires itself")
            parts.append(self._target(ref))
            refs |= {ref}
        for part, its_refs in [self._flat(each, refs) for each in parts]:
            schema |= {key: _both(key, schema[key], value) if key in schema else value for key, value in part.items()}
            refs |= its_refs
        return schema, refs

    def _target(self, ref: str) -> Any:
        start, *keys = unquote(ref).split("/")
        if start != "#":
            raise ValueError(f"the $ref {ref} does not point into the schema")
        target: Any = self._root
        for key in keys:
            target = target[int(key) if isinstance(target, list) else key.replace("~1", "/").replace("~0", "~")]
        return target

    def _first(self, options: list[Schema], variant: int, refs: Refs) -> Any:
        for option in options[:-1]:
            with contextlib.suppress(_NoValueError):
                return self.value(option, variant, refs)
        return self.value(options[-1], variant, refs)

    def _object(self, schema: Schema, variant: int, refs: Refs, in_full: bool) -> dict[str, Any]:
        properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        required, least = schema.get("required", ()), schema.get("minProperties", 0)
        made = {name: self.value(properties.get(name, others), variant, refs) for name in required}
        for name, each in properties.items():
            is_tag = isinstance(each, dict) and "const" in each  # a union needs its tag, even one with a default
            wanted = in_full or is_tag or variant or len(made) < least
            if wanted and name not in made and len(made) < schema.get("maxProperties", FAR):
                with contextlib.suppress(_NoValueError):
                    made[name] = self.value(each, variant, refs)
        for index in range(least - len(made)):
            made[self.value(schema.get("propertyNames", True), index, refs)] = self.value(others, variant, refs)
        return {name: made[name] for name in properties if name in made} | made

    def _array(self, schema: Schema, variant: int, refs: Refs) -> list[Any]:
        prefix, least = schema.get("prefixItems", []), schema.get("minItems", 0)
        items: list[Any] = []
        try:
            for index in range(min(max(least, len(prefix), 1), schema.get("maxItems", FAR))):
                each = prefix[index] if index < len(prefix) else schema.get("items", True)
                if schema.get("uniqueItems"):
                    items.append(self._unlike(items, each, variant, refs))
                else:
                    items.append(self.value(each, variant, refs))
        except _NoValueError:
            if len(items) < least:
                raise
        return items

    def _unlike(self, items: list[Any], schema: Schema | bool, variant: int, refs: Refs) -> Any:
        for step in range(len(items), 2 * len(items) + 8):
            if (item := self.value(schema, variant + step, refs)) not in items:
                return item
        raise _NoValueError("uniqueItems needs more different items than it can make")


def _both(keyword: str, ours: Any, theirs: Any) -> Any:
    """Merges two values of one keyword, for two schemas that must both hold."""
    match keyword:
        case "properties":
            return ours | theirs | {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
        case "items":
            return {"allOf": [ours, theirs]}
        case "required":
            return [*ours, *theirs]
        case "enum":
            return [each for each in ours if each in theirs]
        case "type" if {str(ours), str(theirs)} == {"integer", "number"}:
            return "integer"
        case "type" if isinstance(ours, list):
            return theirs
    if keyword.startswith(("min", "exclusiveMin")):
        return max(ours, theirs)
    return min(ours, theirs) if keyword.startswith(("max", "exclusiveMax")) else ours


def _number(schema: Schema, variant: int) -> int | float:
    """Returns the allowed number nearest to 1. Without multipleOf, it has as few decimals as possible."""
    multiple = schema.get("multipleOf")
    steps = [Fraction(str(multiple))] if multiple else [Fraction(1, 10**digits) for digits in range(16)]
    if schema.get("type") == "integer":
        steps = [Fraction(steps[0].numerator)]
    for step in steps:
        first, last = _multiples(schema, step)
        if last - first >= variant:
            break
    if last < first:
        raise _NoValueError("its bounds allow no number")
    offset = min(max(math.ceil(1 / step), first), last) - first + variant
    exact = [(first + (offset + ahead) % (last - first + 1)) * step for ahead in range(16)]
    numbers = [int(each) if each.denominator == 1 else float(each) for each in exact]
    # Validators divide floats, and in floats 0.3 is not a multiple of 0.1.
    return next((each for each in numbers if not multiple or (each / multiple).is_integer()), numbers[0])


def _multiples(schema: Schema, step: Fraction) -> tuple[int, int]:
    def bounds(keyword: str) -> list[Fraction]:
        return [Fraction(str(schema[keyword])) / step] if keyword in schema else []

    lows = [*map(math.ceil, bounds("minimum")), *(math.floor(each) + 1 for each in bounds("exclusiveMinimum"))]
    highs = [*map(math.floor, bounds("maximum")), *(math.ceil(each) - 1 for each in bounds("exclusiveMaximum"))]
    return max(lows, default=min([0, *highs]) - FAR), min(highs, default=max([0, *lows]) + FAR)


def _string(schema: Schema, variant: int) -> str:
    shortest, longest = schema.get("minLength", 0), schema.get("maxLength", FAR)
    if shortest > longest:
        raise _NoValueError("minLength is above maxLength")
    if schema.get("format") in _FORMATS:
        return _FORMATS[schema["format"]](variant)
    if "pattern" in schema and (text := patterns.matching(schema["pattern"], shortest, longest, variant)) is not None:
        return text
    mark = str(variant or "")
    return ("stub".ljust(shortest, "x")[: max(longest - len(mark), 0)] + mark)[:longest]
