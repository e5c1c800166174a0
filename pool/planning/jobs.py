"""The schema and loader of the jobs file that `pool plan` reads."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from pool.config import toml_file
from pool.config.schema import Amount, Name, Price, Table

MAX_JOBS = 32
MAX_GPUS = 1000  # for one model

Watts = Annotated[float, Field(ge=0, le=100_000)]


class Job(Table):
    name: Name | None = None
    model: str
    users: Annotated[int, Field(ge=1, le=100_000)] | None = None
    rate: Annotated[float, Field(ge=0.01, le=10_000)] | None = None
    prompt_tokens: Annotated[int, Field(ge=1, le=1_000_000)]
    output_tokens: Annotated[int, Field(ge=1, le=16_384)] | None = None
    price: Price | None = None
    gpus: Annotated[int, Field(ge=1, le=MAX_GPUS)] | None = None

    @model_validator(mode="after")
    def _has_one_load(self) -> Self:
        if (self.users is None) == (self.rate is None):
            raise ValueError("give either users (requests open at once) or rate (requests a second)")
        return self

    @property
    def answer_tokens(self) -> int:
        """The output tokens of each request. To an engine, an embedding or a score is an answer of one token."""
        return self.output_tokens or 1


class Targets(Table):
    ttft_s: Annotated[float, Field(gt=0, le=600)] | None = None
    tokens_per_s: Amount | None = None


class Power(Table):
    card_watts: Watts | None = None
    slot_watts: Watts = 100  # each GPU's share of the switches, fans and power supply losses
    host_watts: Watts = 1000


class JobsFile(Table):
    version: Literal[1] = 1
    card: Annotated[str, BeforeValidator(lambda it: str(it) if type(it) in (int, float) else it)] | None = None
    sla: Targets = Targets()
    power: Power = Power()
    job: Annotated[list[Job], Field(min_length=1, max_length=MAX_JOBS)]


_TABLES: dict[Any, type[BaseModel]] = {"job": Job, "sla": Targets, "power": Power, "price": Price}
_HINT = "Each job starts with the line [[job]], with two brackets on each side."


def load(path: Path) -> JobsFile:
    try:
        return JobsFile.model_validate(toml_file.read(path, "The argument of `pool plan`", _HINT))
    except ValidationError as error:
        raise toml_file.mistakes(path, [_explain(each) for each in error.errors()]) from None


def _explain(mistake: ErrorDetails) -> str:
    location = mistake["loc"]
    if mistake["type"] == "extra_forbidden":
        table = next((_TABLES[part] for part in reversed(location[:-1]) if part in _TABLES), JobsFile)
        hint = " Put it under a line [[job]]." if location[0] in Job.model_fields else ""
        return toml_file.unknown_key(mistake, table, hint)
    if location == ("job",):
        return f"It needs 1 to {MAX_JOBS} jobs. {_HINT}"
    if location == ("version",):
        return f"version = {toml_file.show(mistake['input'])}: this gpu-pool reads version 1. Upgrade, or correct it."
    return toml_file.explain(mistake)
