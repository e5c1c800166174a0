"""Finds what `pool bench` measures, and the targets that it is held to: servers, or a model's stub engines."""

import os
from dataclasses import dataclass

from msgspec.structs import replace

from pool.admin.client import AdminClient, NotRunningError
from pool.bench import live
from pool.bench.results import Source
from pool.bench.simulation import Engine
from pool.cli.bench_options import BenchOptions
from pool.cli.output import say
from pool.config import models_file
from pool.config.locations import Locations
from pool.config.schema import Config, Model
from pool.config.values import base_url
from pool.domain.backend import Backend
from pool.domain.status import Status
from pool.engines.stub import setup
from pool.engines.stub.cache import BLOCK_TOKENS
from pool.engines.stub.scheduler import Limits
from pool.engines.stub.timing import Timing
from pool.engines.vllm import command
from pool.errors import PoolError, UsageError, did_you_mean
from pool.sizing.fit import gigabytes
from pool.sizing.shape import from_name
from pool.store.folder import StateFolder
from router.protocol import Sla

STUB_MODEL = "llama-3.3-70b"


@dataclass(frozen=True)
class Servers:
    targets: list[live.Target]
    sla: Sla

    @property
    def model(self) -> str:
        return self.targets[0].model or ""

    @property
    def source(self) -> Source:
        return Source.STUB if any(each.is_stub for each in self.targets) else Source.MEASURED


@dataclass(frozen=True)
class Stubs:
    model: str
    replicas: int
    args: list[str]  # the stub's command line
    sla: Sla
    timing: Timing
    limits: Limits
    context_tokens: int

    def engines(self) -> list[Engine]:
        return [Engine(self.timing, self.limits) for _ in range(self.replicas)]


async def servers(options: BenchOptions) -> Servers:
    status = None if options.url else _running_pool()
    urls = [status.url] if status else [_url(each) for each in options.url or ()]
    targets = [live.Target(url, options.model, _api_key(options), options.ignore_eos) for url in urls]
    for target in targets:
        await target.prepare()
    if len(models := dict.fromkeys(str(target.model) for target in targets)) > 1:
        raise UsageError(f"The addresses list different models first: {', '.join(models)}. Name one with --model.")
    own = [it for it in (status.models if status else ()) if targets[0].model in (it.name, *it.aliases)]
    return Servers(targets, _aimed(Sla(True, own[0].ttft_target_s, own[0].tokens_per_s) if own else Sla(), options))


def stubs(options: BenchOptions) -> Stubs:
    model = options.model or STUB_MODEL
    args, sla = _stub_of(model)
    timing, limits = setup.hardware(flags := setup.parse_flags(args))
    context_tokens = flags.max_model_len or min(timing.shape.max_context, limits.kv_tokens - BLOCK_TOKENS)
    return Stubs(model, options.stub_replicas, args, _aimed(sla, options), timing, limits, context_tokens)


def _aimed(sla: Sla, options: BenchOptions) -> Sla:
    tokens_per_s = sla.tokens_per_s if options.pace is None else options.pace
    return replace(sla, ttft_s=options.ttft or sla.ttft_s, tokens_per_s=tokens_per_s)


def _stub_of(model: str) -> tuple[list[str], Sla]:
    """Returns the stub's command line for a model of the catalog, or for any other name, and that model's targets."""
    config = models_file.load(models_file.locate(Locations()))
    if (name := config.owners.get(model)) is None:
        close = did_you_mean(model[:200], config.owners)
        try:
            name, config = model, Config(sla=config.sla, models={model: Model()})
        except ValueError:
            raise UsageError(f"--model {model!r:.80} is not a name. Use one such as qwen-72b-fp8.") from None
        size = gigabytes(from_name(model).weight_bytes)
        say(f"{model} is not in the catalog, so the stub guesses {size} of weights.{close}", aside=True)
    name = config.base_of(name)
    if config.models[name].task != "generate":
        raise UsageError(f"pool bench measures generation, and {model!r} does not generate. Name another --model.")
    args = ["serve", config.source_of(name), *command.arguments(config, name, Backend.STUB)]
    return args, replace(config.sla_of(name).for_router(), enforce=True)


def _running_pool() -> Status:
    try:
        return AdminClient(StateFolder(Locations().state_dir)).status()
    except NotRunningError as error:
        raise PoolError(f"{error}\nOr give --url, or use --simulate or --compare, which need no pool.") from None


def _url(text: str) -> str:
    try:
        return base_url(text.removesuffix("/chat/completions"))
    except ValueError as error:
        raise UsageError(f"--url {text!r:.200}: {error}.") from None


def _api_key(options: BenchOptions) -> str | None:
    key = os.environ.get(options.api_key_env, "").strip() if options.api_key_env else None
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise UsageError(f"--api-key-env names {options.api_key_env}. Set that variable to the key alone.")
    return key
