"""The handover file: all that a new version needs to take over a running pool.

A release must read the handover of every earlier release, so a field may only be added, with a default.
"""

import math
import platform
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from pool.control.router.router import RouterHandle
from pool.domain.adapter import Adapter
from pool.domain.deployment import Exit, HealthReport, Instance
from pool.domain.desired import DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.domain.kv_tiers import KvTiers
from pool.domain.replica import Backoff, State
from pool.domain.weights import Download, Weights
from pool.errors import PoolError
from pool.node.helper_process import HelperHandle
from pool.node.preflight.evidence import Evidence
from pool.node.preflight.report import Report
from pool.sizing.shape import Shape
from pool.store import costs, desired_state, keys, ledger_schema, response_tables, spending
from pool.store.audit import THE_POOL, Actor
from pool.store.desired_state import StoredState
from pool.telemetry.journal import Event
from router.batches import store as batch_store
from router.messages import PROTOCOL
from router.protocol import Task

VERSION = 1
RESTART = "It cannot be taken up in place. Restart the pool with `pool down` and `pool up`, which reloads the models."
_FORMATS = {
    "target.json": desired_state.VERSION,
    "keys.json": keys.VERSION,
    "ledger.db": ledger_schema.VERSION,
    "spending.json": spending.VERSION,
    "costs.json": costs.VERSION,
    "responses.db": response_tables.VERSION,
    "batches.db": batch_store.VERSION,
}


class Release(Struct, frozen=True):
    """A version of gpu-pool, with the facts that the processes that outlast an upgrade depend on."""

    version: str
    python: str
    ray: str
    protocol: int
    formats: dict[str, int]  # The versions of the files that it writes in the state folder.

    @classmethod
    def installed(cls) -> Self:
        python = ".".join(platform.python_version_tuple()[:2])
        return cls(version("gpu-pool"), python, version("ray"), PROTOCOL, _FORMATS)

    def require_fit_with(self, running: "Release", runs_ray: bool) -> None:
        if runs_ray and self.ray != running.ray:
            raise PoolError(
                f"The installed version has Ray {self.ray}, and the pool runs Ray {running.ray}. {RESTART} Until then, "
                f"or until you install Ray {running.ray} again, the pool may be unable to start an engine."
            )
        if self.python != running.python:
            raise PoolError(f"The installed version has Python {self.python}, not {running.python}. {RESTART}")
        if self.protocol != running.protocol:
            raise PoolError(f"The installed version's router cannot work beside the running one. {RESTART}")
        # Had the new version failed, the old one could not return to files in another format.
        if changed := [name for name, known in running.formats.items() if self.formats.get(name) != known]:
            raise PoolError(f"The installed version has another format for {', '.join(changed)}. {RESTART}")


class Spec(Struct, frozen=True):
    """An engine spec as it was launched. A new version may choose other flags, but only `pool apply` rolls them out."""

    model: str
    task: Task
    source: str
    vllm: str
    program: list[str]
    arguments: list[str]
    env: dict[str, str]
    tiers: KvTiers | None
    shape: Shape
    folder: Path | None  # The weights' place is one of these three.
    download: Download | None
    name: str | None
    share: float = 1.0
    vllm_version: str = ""
    left_out: list[str] = []
    checks_answers: bool = True

    @classmethod
    def of(cls, spec: EngineSpec, downloaded_to: str | None) -> Self:
        folder, download, name = _places(spec.weights.location, downloaded_to)
        return cls(
            model=spec.model,
            task=spec.task,
            source=spec.source,
            vllm=spec.vllm,
            program=list(spec.program),
            arguments=list(spec.arguments),
            env=dict(spec.env),
            tiers=spec.tiers,
            shape=spec.weights.shape,
            folder=folder,
            download=download,
            name=name,
            share=spec.share,
            vllm_version=spec.vllm_version,
            left_out=list(spec.left_out),
            checks_answers=spec.checks_answers,
        )

    def restored(self) -> EngineSpec:
        weights = Weights(self.shape, self.folder or self.download or self.name or "")
        launch = self.vllm, self.program, self.arguments, self.env, self.tiers, self.share
        return EngineSpec(
            self.model, self.task, self.source, weights, *launch, self.vllm_version, self.left_out, self.checks_answers
        )


class Lora(Struct, frozen=True):
    """An adapter as it was resolved."""

    name: str
    base: str
    version: str
    base_weights: str
    folder: Path | None  # Its place is one of these three.
    download: Download | None
    bare_name: str | None

    @classmethod
    def of(cls, adapter: Adapter, downloaded_to: str | None) -> Self:
        return cls(
            adapter.name, adapter.base, adapter.version, adapter.base_weights, *_places(adapter.location, downloaded_to)
        )

    def restored(self) -> Adapter:
        location = self.folder or self.download or self.bare_name or ""
        return Adapter(self.name, self.base, self.version, location, base_weights=self.base_weights)


def _places(place: Path | Download | str, downloaded_to: str | None) -> tuple[Path | None, Download | None, str | None]:
    if isinstance(place, Download):
        return (Path(downloaded_to), None, None) if downloaded_to else (None, place, None)
    return (place, None, None) if isinstance(place, Path) else (None, None, place)


class Wanted(Struct, frozen=True):
    """A desired replica. One at a URL has no spec here, because the catalog has all of it."""

    id: str
    model: str
    spec: Spec | None = None
    gpus: tuple[str, ...] = ()
    url: str | None = None
    restarted_at: float = -math.inf

    def restored(self, at_urls: Mapping[tuple[str, str | None], DesiredReplica]) -> DesiredReplica | None:
        if self.spec:
            return DesiredReplica(self.spec.restored(), self.gpus, None, self.id, self.restarted_at)
        return replace(found, id=self.id) if (found := at_urls.get((self.model, self.url))) else None


class Live(Struct, frozen=True):
    """A replica as the reconciler last saw it. Replica explains the fields."""

    wanted: Wanted
    state: State
    created_at: float
    launched_at: float
    ready_at: float | None
    drain_until: float
    backoff: Backoff
    is_failing: bool
    has_load_slot: bool
    application: str | None  # Its name in Ray Serve.
    kv_name: str
    instance: Instance | None
    monitor: HealthReport | None
    adapters: frozenset[str] = frozenset()
    is_held: bool = False
    crash: Exit | None = None


class PoolFacts(Struct, frozen=True):
    """The control plane's state. PoolState, DesiredState and Catalog explain the fields."""

    catalog_path: Path | None  # None for the shipped catalog.
    catalog: dict[str, Any]  # As it was last applied. The file may have been edited since.
    settings_at_start: dict[str, Any]
    specs: list[Spec]
    unservable: dict[str, str]
    stored: StoredState
    wanted: list[Wanted]
    admitted: frozenset[str]
    suspended: dict[str, str]
    replicas: list[Live]
    has_served: set[str]
    warnings: dict[str, tuple[str, ...]]
    evidence: Evidence
    report: Report | None
    events: list[Event]
    adapters: list[Lora] = []


class Handover(Struct, frozen=True):
    version: int
    release: Release  # The release that ran before the upgrade, and that returns if it fails.
    code: Path  # That release's copy of its code.
    operation: str  # The id of the upgrade.
    pool: PoolFacts
    ray_address: str | None
    descriptors: dict[str, int] = {}
    hash_seed: int = 0
    ray_head: HelperHandle | None = None
    router: RouterHandle = RouterHandle()
    actor: Actor = THE_POOL  # Who asked for the upgrade.

    @property
    def helpers(self) -> list[HelperHandle]:
        return [it for it in (self.ray_head, self.router.authority, *self.router.workers) if it]

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.msgpack.encode(self, enc_hook=str))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            handover = msgspec.msgpack.decode(path.read_bytes(), type=cls, dec_hook=lambda kind, text: kind(text))
        except msgspec.DecodeError as error:
            raise PoolError(
                f"The installed version cannot read the running pool's state ({error}). {RESTART}"
            ) from None
        if handover.version > VERSION:
            raise PoolError(f"The installed version is too much older than the running one. {RESTART}")
        return handover
