"""The plan of a rollout: when a step needs a surge replica, and when it is an outage."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from pool.domain.desired import DesiredReplica, DesiredState
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.host_budget import HostBudget
from pool.domain.kv_tiers import KvTiers
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica, State
from pool.domain.weights import Weights
from pool.scheduling.rollout import RolloutPlanner
from pool.sizing.shape import from_name


def spec(model):
    weights = Weights(from_name("70b-fp8" if model == "big" else "1b"), model)
    return EngineSpec(model, "generate", model, weights, tiers=KvTiers(10**9))


def plan(gpus, moves, budget=HostBudget()):  # noqa: B008 (it is frozen)
    """A GPU is a model's name (with ? if it is not ready), or free, removed or small. An outage ends in !."""
    words = {str(index): word for index, word in enumerate(gpus.split())}
    taken = {gpu: word for gpu, word in words.items() if word not in ("free", "removed", "small")}
    replicas = {gpu: DesiredReplica(spec(word.rstrip("?")), (gpu,)) for gpu, word in taken.items()}
    removed = frozenset(gpu for gpu, word in words.items() if word == "removed")
    desired = replace(
        DesiredState(SimpleNamespace(may_fit=lambda *_: True), tuple(replicas.values())),
        removed=removed,
        admitted=frozenset(words),
    )
    devices = {gpu: Gpu(gpu, "", memory_bytes=(16 if word == "small" else 144) << 30) for gpu, word in words.items()}
    live = {it.id: Replica(it, 0, State.LOADING if "?" in words[gpu] else State.READY) for gpu, it in replicas.items()}
    planner = RolloutPlanner(PoolState(desired, devices, budget, live), needed=("a", "b", "big"))
    steps = []
    for gpu, model in (move.split("=") for move in moves.split()):
        steps += planner.start(DesiredReplica(spec(model), (gpu,))) if model else planner.plan([replicas[gpu]])
    return " ".join(
        f"{(it.new or it.old[0]).gpus[0]}={it.new.model if it.new else ''}{'!' * len(it.outages)}" for it in steps
    )


@pytest.mark.parametrize(
    ("gpus", "moves", "expected"),
    [
        ("a a free", "0=a 1=a", "0=a 1=a"),
        ("a free", "0=a", "1=a 0=a 1="),
        ("a free", "0=b", "1=a 0=b"),
        ("a", "0=a", "0=a!"),
        ("a a", "0= 1=", "0= 0=a 1="),
        ("a a?", "0=a", "0=a!"),
        ("a?", "0=", "0="),
        ("a removed", "0=a", "1=a 0=a 1="),
        ("a removed", "0=", "0=!"),
        ("a removed free", "0=a", "2=a 0=a 2="),
        ("big small", "0=big", "0=big!"),
        ("a free", "1=b 0=a", "1=b 0=a!"),
        ("dropped", "0=a", "0=a"),
    ],
)
def test_only_a_last_replica_needs_a_surge_replica_and_without_one_it_is_an_outage(gpus, moves, expected):
    assert plan(gpus, moves) == expected


def test_a_surge_replica_needs_room_for_its_kv_tiers():
    assert plan("a free", "0=a", HostBudget(memory_bytes=2e9)) == "0=a!"
    assert plan("a free", "0=", HostBudget(memory_bytes=3e9)) == "1=a 0="
    assert plan("a free free", "2=b 0=b", HostBudget(memory_bytes=3e9)) == "2=b 0=b!"
