"""All cards and engines of a running pool, and the stored target that they follow."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence

from pool.config.schema import Config
from pool.control.external import External, terms_in
from pool.control.reconciler import Card, Standing
from pool.control.resolver import Resolver
from pool.domain.backend import Backend
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu, is_called
from pool.domain.kv_tiers import KvTiers
from pool.errors import PoolError, UsageError
from pool.node import host_budget
from pool.node.hardware.host import Host
from pool.node.host_budget import Claim, HostBudget
from pool.node.kv_files import KvFiles
from pool.node.weights.downloader import Downloader
from pool.scheduling.load_order import Waiting, next_turns
from pool.serve.deployment import Loads
from pool.store import versioned
from pool.store.folder import StateFolder
from pool.store.target import Target

STEP_S = 0.2
DOWNLOAD_AGAIN_S = 30.0
MISSING_S = 30.0

log = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self,
        host: Host,
        lineup: Resolver,
        stored: Target,
        state: StateFolder,
        published: Callable[[], Awaitable[object]],
    ) -> None:
        self.published = published  # returns once the router has the fleet as it is now
        self.host = host
        self.lineup = lineup
        self.catalog: Config = lineup.config  # what callers see. During `pool apply` it mixes the old and the new
        self.started_with = lineup.config.pool
        self.target = stored
        self.state = state
        self.downloader = Downloader(state.log("download"))
        self.room = HostBudget()  # for KV tiers
        self.cards: dict[str, Card] = {}
        self.externals = [External(*each) for each in terms_in(lineup.config, lineup.api_keys).items()]
        self.has_served: set[str] = set()  # a model stays listed through a restart of its engines
        self.on_hold: dict[str, str] = {}  # models that the pool failed to move a card to, and why
        self.is_open = False  # the first preflight is over, and the cards have their models
        self._take(host.gpus(), Standing.MEMBER)

    @property
    def is_ready(self) -> bool:
        return self.is_open and all(each.is_ready for each in self._engines() if each.model)

    @property
    def is_settled(self) -> bool:
        """Whether every engine's first start has had a result, and at least one serves."""
        cards = (
            card.is_ready or card.failure or self.downloader.failure(card.recipe.weights)
            for card in self.cards.values()
            if card.recipe
        )
        externals = (each.monitor.has_checked for each in self.externals)
        return self.is_open and all(cards) and all(externals) and bool(self.ready_replicas())

    def ready_replicas(self) -> Counter[str | None]:
        return Counter(each.model for each in self._engines() if each.is_ready)

    def card_counts(self) -> Counter[str]:
        return Counter(card.recipe.model for card in self.cards.values() if card.recipe)

    def is_on_call(self, name: str) -> bool:
        """Whether it is on demand, can be loaded, and the models' minimums leave a card over."""
        models = self.catalog.managed if not self.catalog.models[name].min_gpus else {}
        if name not in models or name in self.lineup.refusals or name in self.on_hold or not self.is_open:
            return False
        counts = self.card_counts()
        return len(self.members()) > sum(min(counts[each], model.min_gpus) for each, model in models.items())

    def shortfalls(self) -> dict[str, int]:
        """The min_gpus of each model that has fewer cards."""
        counts, lineup = self.card_counts(), self.lineup
        servable = ((name, it.min_gpus) for name, it in lineup.config.managed.items() if name not in lineup.refusals)
        return {name: least for name, least in servable if counts[name] < least}

    def members(self) -> list[Card]:
        """The cards that placement may use."""
        cards = self.cards.values()
        return [card for card in cards if card.standing is Standing.MEMBER and card.gpu.usable and not card.quarantine]

    def lack_of_room(self, planned: Mapping[Card, EngineSpec | None]) -> list[str]:
        """Why the KV tiers would not fit the host, if these cards had these recipes."""
        claims = [(it.model, it.tiers) for it in planned.values() if it]
        return self.room.problems([*self._claims(but=planned), *claims], self._claims())

    def lack_of_room_for(self, name: str, card: Card | None = None) -> list[str]:
        """For a replica on that card, or on one that is yet to come."""
        tiers = KvTiers.of(self.catalog.models[name])
        return self.room.problems([*self._claims(but=[card]), (name, tiers)], self._claims()) if tiers else []

    def may_take(self, name: str, card: Card) -> bool:
        return self.lineup.may_fit(name, card.gpu) and not self.lack_of_room_for(name, card)

    async def measure_room(self, *coming: Config) -> None:
        if self.lineup.backend is not Backend.STUB:  # its tiers exist only in its timing
            self.room = await asyncio.to_thread(host_budget.measure, [self.lineup.config, *coming], KvFiles(self.state))

    def find(self, wanted: str) -> Card:
        for index, card in enumerate(self.cards.values()):
            if is_called(wanted, card.gpu.id, index, card.gpu.pci_address):
                return card
        raise UsageError(
            f"The pool has no GPU {wanted[:100]!r}. Give an id, a PCI address or an index that `pool status` shows; "
            "`pool check` names cards that the driver did not take."
        )

    async def rescan(self) -> None:
        self._take(await asyncio.to_thread(self.host.gpus), Standing.NEW)

    def quarantine(self, card: Card, cause: str, lasting: bool = True) -> None:
        if self.is_open:  # the start has a list of its own
            log.warning("%s is quarantined: %s.", card.gpu.id, cause)
        card.quarantine = cause
        card.assign(None, time.monotonic() + self.catalog.pool.drain_s)
        if lasting:
            self.target.quarantined[card.gpu.id] = cause
            self.target.assignments.pop(card.gpu.id, None)
            try:
                self.save()
            except PoolError as error:  # the card is out of service all the same
                log.warning("%s", error)

    def store(self, cards: Iterable[Card]) -> None:
        """Makes what these cards do now outlast a restart."""
        stored = self.target
        for card in cards:
            gpu_id = card.gpu.id
            stored.assignments.pop(gpu_id, None)
            stored.removed.discard(gpu_id)
            if card.recipe:
                stored.assignments[gpu_id] = card.recipe.model
            elif card.standing is Standing.REMOVED:
                stored.removed.add(gpu_id)
            if not card.quarantine:
                stored.quarantined.pop(gpu_id, None)
                stored.must_pass.pop(gpu_id, None)
        stored.left_short = self.shortfalls()
        self.save()

    def save(self) -> None:
        versioned.save(self.state.target, self.target)

    async def run(self, loads: Loads) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_downloading())
            while True:
                await self.step(time.monotonic(), loads)
                await asyncio.sleep(STEP_S)

    async def step(self, now: float, loads: Loads) -> None:
        turns, secrets = self._next_turns(now), self.catalog.secret_variables
        for card in list(self.cards.values()):
            await card.step(now, loads, card.gpu.id in turns, secrets)
        for external in self.externals:
            external.step(now, loads)

    async def stop(self) -> None:
        for deployment in filter(None, (card.deployment for card in self.cards.values())):
            await deployment.end(time.monotonic())
        for external in self.externals:
            await external.monitor.close()

    def _engines(self) -> list[Card | External]:
        return [*self.cards.values(), *self.externals]

    def _claims(self, but: Container[Card | None] = ()) -> list[Claim]:
        return [(it.recipe.model, it.recipe.tiers) for it in self.cards.values() if it.recipe and it not in but]

    def _next_turns(self, now: float) -> list[str]:
        cards = [(card, card.recipe.model) for card in self.cards.values() if card.recipe]
        return next_turns(
            (Waiting(card.gpu.id, model, bool(card.failure)) for card, model in cards if card.wants_turn(now)),
            (held_s for card, _ in cards if (held_s := card.turn_s(now)) is not None),
            Counter(model for card, model in cards if not (card.is_empty or card.is_leaving)),
            list(self.catalog.models),
            self.catalog.pool.parallel_loads,
        )

    async def _keep_downloading(self) -> None:
        while True:
            recipes = {card.recipe.model: card.recipe for card in self.cards.values() if card.recipe}
            fetched = [
                await self.downloader.fetch(recipes[name].weights) for name in self.catalog.models if name in recipes
            ]
            await asyncio.sleep(STEP_S if all(fetched) else DOWNLOAD_AGAIN_S)

    def _take(self, gpus: Sequence[Gpu], standing: Standing) -> None:
        """A card that the driver no longer lists is let go only after a while with no service: a scan can miss one."""
        before, self.cards, now = self.cards, {}, time.monotonic()
        for gpu in gpus:
            card = self.cards[gpu.id] = before.pop(gpu.id) if gpu.id in before else self._card(gpu, standing)
            card.gpu, card.seen_at = gpu, now
        for gpu_id, card in before.items():
            if card.recipe and not card.is_ready and now > card.seen_at + MISSING_S:
                log.warning("%s has left the host, so %s has one card fewer.", gpu_id, card.model)
                card.assign(None, drain_until=0)
            if card.recipe or card.deployment or card.checking:
                self.cards[gpu_id] = card

    def _card(self, gpu: Gpu, standing: Standing) -> Card:
        card = Card(gpu, self.downloader, self.state)
        card.standing = Standing.REMOVED if gpu.id in self.target.removed else standing
        card.quarantine = self.target.quarantined.get(gpu.id, "")
        if card.standing is Standing.NEW:
            log.info("%s has appeared. `pool add-gpu` puts it to work.", gpu.id)
        return card
