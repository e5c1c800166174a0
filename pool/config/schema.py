"""The settings that an operator can change. Flags override POOL_* variables, which override models.toml."""

import math
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from pool.config.values import (
    Amount,
    AnyCase,
    Argument,
    BaseUrl,
    BmcUrl,
    BmcUser,
    Command,
    Domain,
    FabricAddress,
    Folder,
    MachineName,
    Name,
    OmittableField,
    Origin,
    Port,
    Revision,
    Source,
    Variable,
    Words,
    is_loopback,
)
from pool.config.vllm_flags import (
    MAX_GPUS_PER_REPLICA,
    OFFLOAD_FLAGS,
    flag_value,
    flag_values,
    mentions,
    reject_reserved,
)
from router import protocol
from router.protocol import Sla, Task
from router.units import nano_of

MAX_MODELS = 1000
_ADAPTER_KEYS = ("base", "source", "revision", "aliases", "price", "fallbacks")
_ENGINE_KEYS = {"min_gpus", "max_gpus", "gpus_per_replica", "gpu_share", "vllm", "vllm_args", "env"}

Check = Literal["link", "aer", "ecc", "memory", "compute", "peer", "collective"]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class SlaTable(Table):
    enforce: bool = True
    ttft_s: Annotated[Amount, Field(gt=0)] = 2.0
    tokens_per_s: Amount = 30
    long_prompts: Annotated[Literal["flex", "refuse"], AnyCase] = "flex"
    flex_wait_s: Amount = 120

    def for_router(self) -> Sla:
        return Sla(self.enforce, self.ttft_s, self.tokens_per_s, self.long_prompts == "refuse", self.flex_wait_s)


class Price(Table):
    """A model's prices, in USD per million tokens."""

    input: Amount = 0
    cached_input: Amount | None = None
    output: Amount = 0
    flex_discount: Annotated[float, Field(ge=0, le=1)] = 0

    def in_nano(self) -> protocol.Price:
        cached = self.input if self.cached_input is None else self.cached_input
        return protocol.Price(nano_of(self.input), nano_of(cached), nano_of(self.output), self.flex_discount)


class KvTiersTable(Table):
    """The sizes of the memory and disk tiers that each replica offloads its KV cache to."""

    memory_gb: Annotated[Amount, Field(ge=1)]
    disk_gb: Amount = 0
    disk_path: Folder | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.disk_gb) != bool(self.disk_path):
            raise ValueError("a disk tier needs both disk_gb and disk_path; give both, or neither")
        if 0 < self.disk_gb <= self.memory_gb:
            raise ValueError("the disk tier holds a copy of the memory tier, so raise disk_gb above memory_gb")
        return self


class Model(Table):
    source: Source | None = None
    revision: Revision | None = None
    task: Annotated[Task, AnyCase] = "generate"
    aliases: list[Name] = []
    base: Name | None = None  # This makes the model a LoRA adapter of another.
    context_length: Annotated[int, Field(ge=1, le=100_000_000)] | None = None
    min_gpus: Annotated[int, Field(ge=0, le=1000)] = 1
    max_gpus: Annotated[int, Field(ge=1, le=1000)] | None = None
    gpus_per_replica: Annotated[int, Field(ge=1, le=MAX_GPUS_PER_REPLICA)] = 1
    gpu_share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    vllm: Command | None = None
    vllm_args: Annotated[list[Argument], AfterValidator(reject_reserved)] = []
    env: dict[Variable, Argument] = {}
    kv_tiers: KvTiersTable | None = None
    check_answers: bool | None = None
    price: Price | None = None
    fallbacks: list[Name] = []
    urls: Annotated[list[BaseUrl], Field(min_length=1, max_length=256)] = []
    api_key_env: Variable | None = None
    omit_fields: Annotated[list[OmittableField], Field(max_length=64)] = []
    sla: SlaTable = SlaTable()

    @property
    def names_task(self) -> bool:
        """Whether `task` is final. If not, the model's files decide: see Catalog.task_of."""
        return "task" in self.model_fields_set or bool(self.urls)

    @property
    def is_managed(self) -> bool:
        return not (self.urls or self.base)

    @property
    def has_answer_check(self) -> bool:
        """By default, an engine that someone else runs gets no requests of the pool's own, as it may bill for them."""
        return not self.urls if self.check_answers is None else self.check_answers

    @property
    def min_replicas(self) -> int:
        return math.ceil(self.min_gpus / self.gpus_per_replica)

    @property
    def max_replicas(self) -> float:
        return self.max_gpus // self.gpus_per_replica if self.max_gpus else math.inf

    @property
    def engine_args(self) -> tuple[str, ...]:
        """The operator's choices that decide an engine's speed, as flags."""
        split = ("--tensor-parallel-size", str(self.gpus_per_replica)) if self.gpus_per_replica > 1 else ()
        return *split, *self.vllm_args

    def can_grow(self, gpus: int) -> bool:
        """Returns whether max_gpus allows another replica, when the model has this many GPUs."""
        return gpus // self.gpus_per_replica < self.max_replicas

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_gpus is not None and self.min_gpus > self.max_gpus:
            raise ValueError(f"min_gpus = {self.min_gpus} is above max_gpus = {self.max_gpus}; change one of them")
        if self.urls and (keys := self.model_fields_set & _ENGINE_KEYS):
            raise ValueError(f"someone else runs the engines at urls; remove urls, or {', '.join(sorted(keys))}")
        if self.api_key_env and not self.urls:
            raise ValueError("api_key_env is the key of the engines at urls; add urls, or remove it")
        if self.omit_fields and not self.urls:
            raise ValueError("omit_fields is for engines at urls, as the pool's own take every field; remove it")
        if self.gpus_per_replica > 1 and mentions(self.vllm_args, "--tensor-parallel-size"):
            raise ValueError("gpus_per_replica sets --tensor-parallel-size; remove that flag from vllm_args")
        if self.context_length and flag_value(self.vllm_args, "--max-model-len"):
            raise ValueError("context_length and --max-model-len in vllm_args set the same thing; remove one")
        return self

    @model_validator(mode="after")
    def _has_whole_replicas(self) -> Self:
        size = self.gpus_per_replica
        if size > 1 and self.gpu_share < 1:
            raise ValueError(
                "a replica has either several GPUs or a share of one; remove gpus_per_replica or gpu_share"
            )
        if self.max_replicas < (least := max(self.min_replicas, 1)):
            raise ValueError(f"GPUs come in whole replicas of {size}, so raise max_gpus to {least * size} or more")
        if self.gpu_share < 1 and flag_value(self.vllm_args, "--gpu-memory-utilization"):
            raise ValueError("gpu_share and --gpu-memory-utilization in vllm_args set the same thing; remove one")
        return self

    @model_validator(mode="after")
    def _leaves_the_engine_to_its_base(self) -> Self:
        if self.base and (keys := sorted(self.model_fields_set.difference(_ADAPTER_KEYS))):
            raise ValueError(f"an adapter runs on its base's engines, so set {', '.join(keys)} on {self.base} instead")
        return self

    @model_validator(mode="after")
    def _can_have_tiers(self) -> Self:
        if self.kv_tiers and (self.urls or self.task != "generate"):
            raise ValueError("kv_tiers is for models that generate on the pool's own GPUs; remove it")
        if self.kv_tiers and (flag := next((each for each in OFFLOAD_FLAGS if mentions(self.vllm_args, each)), None)):
            raise ValueError(f"kv_tiers and {flag} in vllm_args both set up offloading; remove one")
        return self

    @model_validator(mode="after")
    def _can_have_revision(self) -> Self:
        if self.revision and self.urls:
            raise ValueError("someone else chooses the weights of the engines at urls; remove revision")
        if self.revision and mentions(self.vllm_args, "--revision"):
            raise ValueError("revision and --revision in vllm_args set the same thing; remove one")
        return self


class PoolTable(Table):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Port = 8000
    ops_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    ops_port: Port = 8001
    allow_anonymous: bool = False
    vllm: Command = "vllm"
    drain_s: Amount = 30
    hang_timeout_s: Annotated[Amount, Field(ge=10)] = 600
    router_workers: Annotated[int, Field(ge=1, le=64)] | None = None
    parallel_loads: Annotated[int, Field(ge=1, le=1000)] = 4
    strict_fabric: bool = False
    skip_checks: Annotated[list[Annotated[Check, AnyCase]], NoDecode, Words] = []
    probe_python: Command | None = None
    probe_timeout_s: Annotated[Amount, Field(gt=0)] = 120
    rebalance: bool = False
    idle_s: Amount = 600
    media_domains: Annotated[list[Domain], NoDecode, Words] = []
    cors_origins: Annotated[list[Origin], NoDecode, Words] = []
    public_catalog: bool = False
    list_aliases: bool = False
    keep_alive_after_s: Amount | None = None
    ledger_days: Annotated[Amount, Field(ge=1)] = 35
    ledger_gb: Annotated[Amount, Field(gt=0)] = 4
    files_gb_per_key: Amount = 10
    keep_responses_days: Amount = 0
    responses_gb: Amount | None = None


class ServiceTable(Table):
    """How the pool connects to a service that manages hardware."""

    ca_file: Annotated[Argument, Field(min_length=1)] | None = None
    verify_tls: bool = True

    def require_safe(self, address: str, sends_password: bool = True) -> Self:
        url = urlsplit(address)
        if sends_password and url.scheme == "http" and self.verify_tls and not is_loopback(url.hostname or ""):
            raise ValueError("plain http shows the password to the network; use https, or set verify_tls = false")
        if self.ca_file and not (self.verify_tls and url.scheme == "https"):
            raise ValueError("ca_file has no effect with plain http or verify_tls = false; remove one of them")
        return self


class BmcTable(ServiceTable):
    url: BmcUrl
    user: BmcUser
    password_env: Variable

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        return self.require_safe(self.url)


class FabricTable(ServiceTable):
    """The LIQID fabric from which `pool add-gpu --attach` takes GPUs."""

    address: FabricAddress
    machine: MachineName
    credentials_env: Variable | None = None
    wait_s: Annotated[float, Field(ge=1, le=3600)] = 120

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        return self.require_safe(self.address, sends_password=bool(self.credentials_env))


class Config(Table):
    """The contents of models.toml."""

    version: Literal[1] = 1
    pool: PoolTable = PoolTable()
    sla: SlaTable = SlaTable()
    bmc: BmcTable | None = None
    fabric: FabricTable | None = None
    models: Annotated[dict[Name, Model], Field(max_length=MAX_MODELS)] = {}

    @property
    def managed(self) -> dict[str, Model]:
        """The models that have engines on the pool's own GPUs, as opposed to adapters and models at external URLs."""
        return {name: model for name, model in self.models.items() if model.is_managed}

    def base_of(self, name: str) -> str:
        """Returns the model whose replicas serve this one. That is the model itself, unless it is an adapter."""
        return self.models[name].base or name

    def adapters_of(self, base: str) -> list[str]:
        return [name for name, model in self.models.items() if model.base == base]

    def family(self, base: str) -> dict[str, Model]:
        """Returns a model and its adapters."""
        return {name: self.models[name] for name in (base, *self.adapters_of(base))}

    @property
    def on_demand(self) -> list[str]:
        return [name for name, model in self.models.items() if not model.min_gpus]

    @property
    def owners(self) -> dict[str, str]:
        """Maps each model name and alias to the model's name."""
        return {each: name for name, model in self.models.items() for each in (name, *model.aliases)}

    @property
    def secret_variables(self) -> frozenset[str]:
        """The variables that hold the pool's own secrets. Engines may run a model's code, so they do not get them."""
        names = [self.bmc.password_env if self.bmc else None, self.fabric.credentials_env if self.fabric else None]
        names += (model.api_key_env for model in self.models.values())
        return frozenset(filter(None, names)) - {"HF_TOKEN"}

    def source_of(self, name: str) -> str:
        return self.models[name].source or name

    def revision_of(self, name: str) -> str:
        return self.models[name].revision or flag_value(self.models[name].vllm_args, "--revision") or "main"

    def media_domains_of(self, name: str) -> tuple[str, ...]:
        own = flag_values(self.models[name].vllm_args, "--allowed-media-domains")
        return tuple(domain.lower() for domain in own or self.pool.media_domains)

    def sla_of(self, name: str) -> SlaTable:
        return self.sla.model_copy(update=self.models[self.base_of(name)].sla.model_dump(exclude_unset=True))


class Overrides(BaseSettings, PoolTable):
    """The [pool] settings that come from flags and POOL_* variables."""

    model_config = SettingsConfigDict(env_prefix="POOL_", env_ignore_empty=True, strict=False)
