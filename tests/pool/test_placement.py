import random
from collections import Counter

import pytest

from pool.config.schema import Model
from pool.domain.desired import Placement
from pool.domain.fabric import Fabric
from pool.domain.gpu import Gpu
from pool.node.hardware.simulated import StubHost
from pool.scheduling.layout import Layout, Need
from pool.scheduling.placement import by_need, describe_gap, place

MODELS = {"a": Model(min_gpus=2), "b": Model(), "c": Model(max_gpus=1)}
GROUP = Model(gpus_per_replica=4)


def placed_on(models, ids, before, fits=lambda name, gpu: True, no_preempt=()):
    """Returns the model of each GPU, for models that take one whole GPU."""
    layout = Layout([Gpu(it, "") for it in ids], fits=lambda name, gpu: fits(name, gpu.id))
    previous = [Placement(gpu, model, (gpu,)) for gpu, model in before.items()]
    return {it.gpus[0]: it.model for it in place(models, layout, previous, no_preempt)}


def host(count, *faults):
    """Returns GPUs that alternate between two sockets. Each fault is a pair that failed a test together."""
    gpus = StubHost(count).gpus()
    return Layout(gpus, Fabric(frozenset(frozenset(gpus[index].id for index in pair) for pair in faults)))


def indices(placements):
    return [(it.model, [int(gpu[-4:], 16) for gpu in it.gpus]) for it in placements]


@pytest.mark.parametrize(("gpus", "expected"), [(1, "a"), (3, "aab"), (4, "aabc"), (5, "aabcb"), (8, "aabcbaba")])
def test_minimums_are_met_in_file_order_and_the_rest_is_spread_evenly(gpus, expected):
    assert "".join(placed_on(MODELS, list("01234567"[:gpus]), {}).values()) == expected


def test_gpus_beyond_every_maximum_stay_free():
    assert placed_on({"c": MODELS["c"]}, ["0", "1"], {}) == {"0": "c"}


def test_assignments_follow_the_gpu_and_not_its_position():
    before = placed_on(MODELS, list("01234"), {})
    assert placed_on(MODELS, list("43210"), before) == before


def test_a_new_model_takes_only_a_gpu_that_another_can_spare():
    models = {"new": Model(), **MODELS}
    assert placed_on(models, list("0123"), dict(zip("0123", "aabc", strict=True))) == dict(
        zip("0123", "aabc", strict=True)
    )
    assert Counter(placed_on(models, list("01234"), dict(zip("01234", "aabcb", strict=True))).values())["new"] == 1


def test_a_model_gets_only_gpus_that_it_fits():
    placed = placed_on(
        {"big": Model(), "small": Model()}, ["64", "144"], {}, lambda name, gpu: name != "big" or gpu == "144"
    )
    assert placed == {"64": "small", "144": "big"}


def test_placing_again_changes_nothing():
    rng = random.Random(0)
    for _ in range(300):
        models = {name: Model(min_gpus=(low := rng.randint(0, 2)), max_gpus=low + rng.randint(1, 4)) for name in "abcd"}
        gpus = [str(index) for index in range(rng.randint(0, 12))]
        placed = placed_on(models, gpus, {gpu: rng.choice("abcdx") for gpu in gpus})
        assert placed_on(models, gpus, placed) == placed
        assert all(count <= models[name].max_gpus for name, count in Counter(placed.values()).items())


def test_a_new_gpu_goes_to_who_waits_then_to_who_refuses_most_then_to_who_has_least():
    models = {name: Model() for name in ("full", "many", "few", "refusing", "short", "waiting")}
    models |= {"full": Model(max_gpus=1), "short": Model(min_gpus=2)}
    counts = {"full": 1, "many": 3, "few": 1, "refusing": 5, "short": 1}
    assert by_need(models, counts, {"full": 99, "refusing": 7}) == ["waiting", "short", "refusing", "few", "many"]


def test_a_model_that_a_command_left_short_takes_a_free_gpu_but_no_others():
    models, before = {"a": Model(), "b": Model()}, {"0": "b", "1": "b"}
    assert placed_on(models, ["0", "1"], before, no_preempt=["a"]) == before
    assert placed_on(models, ["0", "1", "2"], before, no_preempt=["a"]) == before | {"2": "a"}


def test_a_group_stays_on_one_socket_and_the_models_before_it_make_way():
    placed = place({"small": Model(min_gpus=3, max_gpus=3), "big": GROUP}, host(7))
    assert indices(placed) == [("big", [0, 2, 4, 6]), ("small", [1]), ("small", [3]), ("small", [5])]


def test_a_group_spans_sockets_only_if_neither_holds_it():
    assert indices(place({"big": GROUP}, host(4))) == [("big", [0, 1, 2, 3])]


def test_min_gpus_and_max_gpus_count_gpus_in_whole_replicas():
    assert len(place({"big": Model(gpus_per_replica=4, max_gpus=11)}, host(16))) == 2
    placed = place({"big": Model(gpus_per_replica=4, min_gpus=5), "small": Model()}, host(9))
    assert Counter(it.model for it in placed) == {"big": 2, "small": 1}


def test_no_group_spans_a_fault_and_no_group_is_lost_to_one_needlessly():
    rng = random.Random(0)
    for _ in range(200):
        layout = host(12, *(rng.sample(range(12), 2) for _ in range(rng.randint(1, 5))))
        placed = place({"big": Model(gpus_per_replica=4, min_gpus=8, max_gpus=8)}, layout)
        assert len(placed) == 2 and not any(layout.fabric.has_fault(it.gpus) for it in placed)


def test_the_gap_counts_only_gpus_that_can_work_together():
    assert describe_gap(host(3), Need("big", 4)) == "1 more GPU for a replica of 4"
    assert describe_gap(host(4, (0, 1)), Need("big", 4)).startswith("1 more GPU for a replica of 4, because some")


def test_small_models_are_packed_and_never_overfill_a_gpu():
    shares = {"a": 0.5, "b": 0.3, "c": 0.5, "d": 0.7}
    placed = place({name: Model(gpu_share=share, max_gpus=1) for name, share in shares.items()}, host(2))
    assert sorted(sorted(it.model for it in placed if it.gpus == (gpu.id,)) for gpu in host(2).gpus) == [
        ["a", "c"],
        ["b", "d"],
    ]


def test_two_replicas_of_one_model_never_share_a_gpu():
    assert indices(place({"a": Model(gpu_share=0.1, min_gpus=3)}, host(2))) == [("a", [0]), ("a", [1])]
