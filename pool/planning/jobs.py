"""The schema and loader of the jobs file that `pool plan` reads."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from pool.bench.agents import Turn
from pool.bench.sessions import FULL_CONTEXT, LEAST_CONTEXT, MEAN_TURNS, Agents
from pool.config import toml_file
from pool.config.schema import Price, Table
from pool.config.values import Amount, Name

MAX_JOBS = 32
MAX_GPUS = 1000  # for one model

Watts = Annotated[float, Field(ge=0, le=100_000)]


class Job(Table):
    name: Name | None = None
    model: str
    users: Annotated[int, Field(ge=1, le=100_000)] | None = None
    rate: Annotated[float, Field(ge=0.01, le=10_000)] | None = None
    runs_per_minute: Annotated[float, Field(ge=0.01, le=1000)] | None = None
    context_tokens: Annotated[int, Field(ge=LEAST_CONTEXT, le=100_000_000)] | None = None
    prompt_tokens: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    output_tokens: Annotated[int, Field(ge=1, le=16_384)] | None = None
    price: Price | None = None
    gpus: Annotated[int, Field(ge=1, le=MAX_GPUS)] | None = None

    @model_validator(mode="after")
    def _has_one_load(self) -> Self:
        if [self.users, self.rate, self.runs_per_minute].count(None) != 2:
            loads = "users (requests open at once), rate (requests a second) or runs_per_minute (agent runs)"
            raise ValueError(f"give either {loads}")
        if self.runs_per_minute and (self.prompt_tokens or self.output_tokens):
            raise ValueError("agent runs have their own lengths; remove prompt_tokens and output_tokens")
        if not self.runs_per_minute and not self.prompt_tokens:
            raise ValueError("prompt_tokens is missing; add it")
        if not self.runs_per_minute and self.context_tokens:
            raise ValueError("context_tokens is for agent runs; remove it, or use runs_per_minute")
        return self

    @property
    def agents(self) -> Agents | None:
        return Agents(context_tokens=self.context_tokens or FULL_CONTEXT) if self.runs_per_minute else None

    @property
    def request(self) -> Turn:
        """The job's mean request. To an engine, an embedding or a score is an answer of one token."""
        if self.agents:
            return self.agents.mean_turn
        assert self.prompt_tokens
        return Turn(0, self.prompt_tokens, self.prompt_tokens, self.output_tokens or 1)

    @property
    def answer_tokens(self) -> int:
        return self.request.output_tokens

    @property
    def longest_tokens(self) -> int:
        return self.agents.longest_tokens if self.agents else self.request.prompt_tokens + (self.output_tokens or 0)

    @property
    def requests_per_s(self) -> float:
        """The rate at which requests are offered. It is 0 for users, whose rate depends on the pool's speed."""
        return self.rate or (self.runs_per_minute or 0) / 60 * MEAN_TURNS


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
