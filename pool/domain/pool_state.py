"""The desired state beside the observed state, with the questions that the control plane asks about both."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pool.config.schema import Config
from pool.domain.adapter import Adapter
from pool.domain.desired import Availability, DesiredReplica, DesiredState, shares_fit
from pool.domain.engine_spec import EngineSpec
from pool.domain.fabric import Fabric
from pool.domain.gpu import Gpu, matches_gpu
from pool.domain.host_budget import HostBudget
from pool.domain.kv_tiers import KvTiers
from pool.domain.replica import Replica
from pool.errors import UsageError


@dataclass
class PoolState:
    """Plain data. Each field has one writer in pool.control, named in its comment, and everyone else only reads."""

    desired: DesiredState  # StateWriter
    gpus: dict[str, Gpu]  # Inventory. The order is that of the PCI bus.
    host_budget: HostBudget = field(default_factory=HostBudget)  # Inventory
    replicas: dict[str, Replica] = field(default_factory=dict)  # Reconciler
    has_served: set[str] = field(default_factory=set)  # Reconciler. These models stay listed while engines restart.
    under_test: set[str] = field(default_factory=set)  # GpuChecks. A replica on these GPUs gets no requests.
    fabric: Fabric = field(default_factory=Fabric)  # GpuChecks
    warnings: dict[str, tuple[str, ...]] = field(default_factory=dict)  # GpuChecks. The key is a GPU's id.
    paused: dict[str, str] = field(default_factory=dict)  # Rebalancer. It says why no GPU is moved to a model for now.
    # Reconciler. When each model's first load ended. A model on demand has a first load each time that it is called.
    served_since: dict[str, float] = field(default_factory=dict)
    started: bool = False  # ControlPlane. The first preflight is over, and the models are placed.
    # StateWriter. These are the values before each staged change, and the first is the committed one.
    earlier: list[DesiredState] = field(default_factory=list)

    @property
    def config(self) -> Config:
        return self.desired.catalog.config

    @property
    def committed_config(self) -> Config:
        """The configuration that no rollback can take back. Whatever deletes data must go by this one."""
        return (self.earlier or [self.desired])[0].catalog.config

    @property
    def has_managed_models(self) -> bool:
        """Whether the pool runs any engine itself, or is about to. A pool of only `urls` models needs no Ray."""
        return bool(self.config.managed or self.desired.managed)

    @property
    def is_ready(self) -> bool:
        """Whether every desired replica serves, with all its adapters, and no replica is still leaving."""
        serving = [it.desired.id for it in self.serving() if not (it.is_held or self.missing_adapters(it))]
        return self.started and set(serving) == self.replicas.keys() and all(map(self.live, self.desired.replicas))

    @property
    def is_reconciled(self) -> bool:
        """Whether the reconciler has dealt with every unwanted replica, by holding it or by sending it away."""
        wanted = list(map(self.live, self.desired.replicas))
        return all(it in wanted or it.is_held or it.is_leaving for it in self.replicas.values())

    def live(self, desired: DesiredReplica) -> Replica | None:
        replica = self.replicas.get(desired.id)
        return replica if replica and replica.satisfies(desired) and not replica.is_leaving else None

    def serving(self) -> list[Replica]:
        replicas = self.replicas.values()
        return [
            replica for replica in replicas if replica.is_ready and self.under_test.isdisjoint(replica.desired.gpus)
        ]

    def serving_counts(self) -> Counter[str]:
        return Counter(replica.model for replica in self.serving())

    def serves(self, desired: DesiredReplica) -> bool:
        return any(replica.desired.id == desired.id for replica in self.serving())

    def missing_adapters(self, replica: Replica) -> list[Adapter]:
        wanted = self.desired.adapters_for(replica.desired.spec)
        return [adapter for adapter in wanted if adapter.engine_name not in replica.adapters.loaded]

    def adapter_failure(self, adapter: Adapter) -> str:
        """Returns why an engine could not load the adapter, or "" if none has failed to."""
        failures = (replica.adapters.failures.get(adapter.engine_name) for replica in self.replicas.values())
        return next(filter(None, failures), "")

    def staying(self) -> list[DesiredReplica]:
        """Returns the replicas that take room on GPUs: the desired ones, and the others that are not leaving yet."""
        live = (replica.desired for replica in self.replicas.values() if not replica.is_leaving)
        return list({it.id: it for it in (*self.desired.replicas, *live) if it.gpus}.values())

    def replicas_on(self, gpu: str) -> list[Replica]:
        """Returns the replicas whose engines have the GPU, followed by the replicas that wait for the GPU."""
        replicas = (replica for replica in self.replicas.values() if gpu in replica.desired.gpus)
        return sorted(replicas, key=lambda replica: replica.deployment is None)

    def occupants(self, gpu: str) -> list[DesiredReplica]:
        """Returns every replica that has the GPU or is about to have it, each once."""
        live = (replica.desired for replica in self.replicas_on(gpu))
        return list({it.id: it for it in (*live, *self.desired.on_gpu(gpu))}.values())

    def models_on(self, gpu: str) -> list[str]:
        """Returns the models that a GPU serves. A replica that has the whole GPU hides the one that waits for it."""
        occupants = self.occupants(gpu)
        shown = occupants[:1] if occupants and occupants[0].spec.share == 1 else occupants
        return list(dict.fromkeys(replica.model for replica in shown))

    def available_gpus(self) -> list[Gpu]:
        availability = self.desired.availability
        return [gpu for gpu in self.gpus.values() if gpu.usable and availability(gpu.id) is Availability.AVAILABLE]

    def is_free(self, gpu: Gpu) -> bool:
        """Returns whether the GPU works and has no replica. A new or removed GPU is free too."""
        is_taken = self.occupants(gpu.id) or gpu.id in self.under_test
        return gpu.usable and not (is_taken or self.desired.quarantine_cause(gpu.id))

    def find_gpu(self, wanted: str) -> Gpu:
        for index, gpu in enumerate(self.gpus.values()):
            if matches_gpu(wanted, gpu.id, index, gpu.pci_address):
                return gpu
        raise UsageError(
            f"The pool has no GPU {wanted[:100]!r}. Give an id, a PCI address or an index that `pool status` shows; "
            "`pool check` names GPUs that the driver did not take."
        )

    def loads_on_demand(self, name: str) -> bool:
        """Returns whether a request would load this model: it has no minimum, and the other minimums leave it room."""
        model = self.config.models[name]
        if model.base:
            return name not in self.desired.catalog.unservable and self.loads_on_demand(model.base)
        if model.min_gpus or name in self.desired.catalog.unservable or name in self.paused or not self.started:
            return False
        counts, gpus = self.desired.gpu_counts(), self.available_gpus()
        running = {each: self.config.models[each] for each in counts if each in self.config.models}
        least = {each: it.min_replicas * it.gpus_per_replica for each, it in running.items() if it.is_managed}
        kept = sum(min(counts[each], least[each]) * running[each].gpu_share for each in least)
        # Shares cannot be split, so the room must also be on GPUs beside the replicas that no model can spare.
        fixed = [it for it in self.desired.managed if counts[it.model] <= least.get(it.model, 0)]
        taken = (sum(it.spec.share for it in fixed if gpu.id in it.gpus) for gpu in gpus)
        has_place = sum(shares_fit(share + model.gpu_share) for share in taken) >= model.gpus_per_replica
        return has_place and shares_fit(kept + model.gpus_per_replica * model.gpu_share, len(gpus))

    def budget_problems(self, changes: Mapping[str, EngineSpec | None]) -> list[str]:
        """Returns why the KV tiers would not fit the host if the replicas with these ids had these specs, or none."""
        return self._budget_problems(changes, [(spec.model, spec.tiers) for spec in changes.values() if spec])

    def budget_problems_for(self, name: str, replaced: Collection[str] = (), count: int = 1) -> list[str]:
        """Returns why the host has no room for the KV tiers of more replicas of a model, in place of some others."""
        tiers = KvTiers.of(self.config.models[name])
        return self._budget_problems(replaced, [(name, tiers)] * count) if tiers else []

    def _budget_problems(self, replaced: Collection[str], added: list[tuple[str, KvTiers | None]]) -> list[str]:
        running = self.desired.managed
        kept = [(replica.model, replica.spec.tiers) for replica in running if replica.id not in replaced]
        return self.host_budget.problems(kept + added, [(replica.model, replica.spec.tiers) for replica in running])
