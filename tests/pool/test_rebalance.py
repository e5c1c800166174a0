"""Which moves pay. scripts/study plays a whole day of them."""

import math
from dataclasses import replace

import pytest

from pool.scheduling.rebalance import Cooldown, ModelDemand, best_moves, best_recipient


def model(name, gpus, demand, capacity=0.8, **terms):
    served = min(demand, gpus * capacity)
    return replace(ModelDemand(name, gpus, 1, math.inf, served, demand - served, 100 * served, None, 180), **terms)


def moves(*positions):
    return [(donor.name, recipient.name) for donor, recipient in best_moves(positions)]


def test_the_idlest_model_gives_to_the_one_that_refuses_most():
    positions = model("idle", 3, 0.2), model("busy", 2, 1.5), model("short", 2, 1.8), model("flooded", 1, 5)
    assert moves(*positions)[0] == ("idle", "flooded") and "busy" not in [donor for donor, _ in moves(*positions)[:2]]
    assert best_recipient(positions).name == "flooded" and best_recipient(positions[:2]) is None


@pytest.mark.parametrize(
    ("donor", "recipient"),
    [
        (model("a", 2, 0, min_replicas=2), model("b", 1, 5)),
        (model("a", 1, 0, min_replicas=0), model("b", 1, 5)),
        (model("a", 2, 0), model("b", 1, 5, max_replicas=1)),
        (model("a", 2, 0), model("b", 2, 1.62)),
        (model("a", 2, 3), model("b", 1, 9)),
    ],
    ids=["min_gpus", "its last gpu", "max_gpus", "few refusals", "both are full"],
)
def test_nothing_moves(donor, recipient):
    assert moves(donor, recipient) == []


def test_prices_decide_between_two_that_are_full():
    assert moves(model("cheap", 3, 9, usd=1), model("dear", 3, 9, usd=3)) == [("cheap", "dear")]
    assert moves(model("cheap", 3, 9, usd=1), model("dear", 3, 9, usd=1.3)) == []


def test_a_model_that_has_earned_nothing_yet_can_still_take_an_idle_gpu():
    assert moves(model("idle", 3, 0, usd=0), model("new", 1, 0, refused=5, usd=0)) == [("idle", "new")]


def test_a_group_gives_and_takes_whole_replicas():
    flooded_group = model("group", 1, 5, size=4)
    assert moves(model("idle", 4, 0), flooded_group) == []  # Its last GPU would have to go too.
    assert moves(model("idle", 5, 0), flooded_group) == [("idle", "group")]
    assert moves(model("group", 2, 0, size=4), model("flooded", 1, 5)) == [("group", "flooded")]
    assert moves(model("group", 2, 1.5, size=4), model("short", 1, 1)) == []


def test_a_burst_at_light_load_does_not_make_a_model_full():
    burst = model("a", 4, 0.2, refused=0.05)
    assert (burst.busy < 0.2, burst.seen_capacity, moves(model("idle", 3, 0), burst)) == (True, None, [])


def test_a_slow_load_must_be_worth_more():
    donor = model("a", 2, 1.3)
    assert [bool(moves(donor, model("b", 1, 5, load_s=load_s))) for load_s in (10, 600)] == [True, False]


@pytest.mark.parametrize("capacity", [0.4, 0.8, 1.3])
@pytest.mark.parametrize("demands", [(0.1, 0.1, 5), (1, 2, 3), (2, 2, 2), (4, 4, 0.5), (0.9, 0.1, 9)])
def test_steady_demand_soon_leaves_the_gpus_alone(demands, capacity):
    gpus, seen, made = [3, 3, 2], [None] * 3, 0
    while made < 20:
        positions = [replace(model(n, gpus[n], demands[n], capacity), capacity=seen[n]) for n in range(3)]
        seen = [each.seen_capacity for each in positions]
        if not (found := moves(*positions)):
            break
        gpus[found[0][0]] -= 1
        gpus[found[0][1]] += 1
        made += 1
    assert made <= 5


def test_advice_is_followed_only_once_it_has_stood_for_two_minutes():
    patience, advised = Cooldown(), best_moves([model("a", 3, 0), model("b", 1, 5)])
    looks = (advised, 0), ([], 100), (advised, 110), (advised, 220), (advised, 230)
    assert [patience.confirmed(*look) for look in looks] == [[], [], [], [], advised]


def test_figures_from_before_a_change_are_not_used():
    patience = Cooldown()
    assert [patience.window_s(gpus, now) for gpus, now in ((1, 0), (1, 100), (1, 999), (2, 1000))] == [0, 100, 300, 0]
