"""What `pool up` prints: preflight, the placement, each engine's progress, and the address with a request to try."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from pool.cli.output import Narrator, say, say_table
from pool.cli.running import by_warning
from pool.control.main import ControlPlane
from pool.control.resolver import Resolver, downloads
from pool.control.state import Fleet
from pool.domain.backend import Backend
from pool.domain.status import Status
from pool.node.preflight.report import Level, Report
from pool.node.weights import hub
from pool.scheduling.placement import describe_shortfall
from pool.sizing.fit import gigabytes

_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embed": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "fruit", "documents": ["a chair", "an apple"]}),
}


class Progress:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._narrator = Narrator()
        self._announced = False

    def on_preflight(self, text: str) -> None:
        self._narrator.tell("preflight", text)

    def on_open(self, report: Report | None) -> None:
        fleet = self._plane.fleet
        if report:
            rows = []
            for index, card in enumerate(fleet.cards.values()):
                size = gigabytes(card.recipe.weights.shape.weight_bytes) if card.recipe else None
                rows.append((index, card.gpu.id, card.gpu.name, card.model or f"({card.state})", size))
            say_table(("#", "GPU", "CARD", "MODEL", "WEIGHTS"), rows)
        for note in [*(_preflight_notes(self._plane, report) if report else ()), *_notes(fleet)]:
            say(note)

    async def on_step(self) -> None:
        fleet, tell = self._plane.fleet, self._narrator.tell
        for card in fleet.cards.values():
            if card.model:
                tell(f"{card.gpu.id}  {card.model}", card.detail or card.state)
        for url in self._plane.overview.urls():
            if url.ready or url.detail:
                tell(f"{url.url}  {url.model}", "ready" if url.ready else f"down: {url.detail}")
        if fleet.is_settled and not self._announced and await self._plane.router.sync():
            self._announced = True
            _announce(await self._plane.status())


def refusal_lines(lineup: Resolver) -> list[str]:
    return [f"{name} is not served: {reason}." for name, reason in lineup.refusals.items()]


def _preflight_notes(plane: ControlPlane, report: Report) -> Iterator[str]:
    yield from (f"Warning: {each}." for each in (*report.host, *report.fabric) if each.result is Level.WARNING)
    for warning, names in by_warning(list(plane.overview.gpus())).items():
        yield f"Warning for {names}: {warning}."
    idle = (card for card in plane.fleet.cards.values() if card.detail and not card.model)
    yield from (f"{card.gpu.id} is {card.state}: {card.detail}." for card in idle)


def _notes(fleet: Fleet) -> Iterator[str]:
    lineup, config, counts = fleet.lineup, fleet.catalog, fleet.card_counts()
    yield from refusal_lines(lineup)
    yield from config.price_warnings()
    servable = {name: model for name, model in config.managed.items() if name not in lineup.refusals}
    if on_call := [name for name in config.on_demand if name in servable and not counts[name]]:
        yield f"Loaded when called: {', '.join(on_call)}."
    if waiting := [name for name in servable if not counts[name] and name not in on_call]:
        yield f"Waiting for a card: {', '.join(waiting)}. `pool add-gpu` adds one."
    for name, model in servable.items():
        if 0 < counts[name] < model.min_gpus:
            yield describe_shortfall(name, counts[name], model.min_gpus)
    if missing := downloads([card.recipe for card in fleet.cards.values() if card.recipe]):
        cache, free = hub.free_space()
        sizes = ", ".join(f"{name} ({gigabytes(each.total_bytes)})" for name, each in missing.items())
        yield f"To download into {cache}, which has {gigabytes(free)} free: {sizes}."


def _announce(status: Status) -> None:
    serving = [model for model in status.models if model.ready_replicas]
    say(f"\n{'Ready' if status.ready else 'Partly ready (see `pool status`)'} at {status.url}/v1")
    say(f"The dashboard is at {status.ops_url}")
    if status.backend == Backend.STUB and status.gpus:
        say("The cards are simulated and the engines are stubs: answers are made up.")
    if serving:
        example = next((model for model in serving if model.task == "generate"), serving[0])
        path, fields = _EXAMPLES[example.task]
        body = json.dumps({"model": example.name, **fields}, ensure_ascii=False)
        say(f"Models: {', '.join(model.name for model in serving)}. Try:\n")
        key = "" if status.keys is None else ' -H "authorization: Bearer $KEY"'
        say(f"  curl {status.url}/v1/{path}{key} -H 'content-type: application/json' -d {shlex.quote(body)}\n")
