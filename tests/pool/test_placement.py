import random
from collections import Counter

import pytest

from pool.config.schema import Model
from pool.scheduling.placement import by_need, place

MODELS = {"a": Model(min_gpus=2), "b": Model(), "c": Model(max_gpus=1)}


@pytest.mark.parametrize(("gpus", "expected"), [(1, "a"), (3, "aab"), (4, "aabc"), (5, "aabcb"), (8, "aabcbaba")])
def test_minimums_are_met_in_file_order_and_the_rest_is_spread_evenly(gpus, expected):
    assert "".join(place(MODELS, list("01234567"[:gpus]), {}).values()) == expected


def test_gpus_beyond_every_maximum_stay_free():
    assert place({"c": MODELS["c"]}, ["0", "1"], {}) == {"0": "c"}


def test_assignments_follow_the_gpu_and_not_its_position():
    before = place(MODELS, list("01234"), {})
    assert place(MODELS, list("43210"), before) == before


def test_a_new_model_takes_only_a_gpu_that_another_can_spare():
    models = {"new": Model(), **MODELS}
    assert place(models, list("0123"), dict(zip("0123", "aabc", strict=True))) == dict(zip("0123", "aabc", strict=True))
    assert Counter(place(models, list("01234"), dict(zip("01234", "aabcb", strict=True))).values())["new"] == 1


def test_a_model_gets_only_gpus_that_it_fits():
    placed = place(
        {"big": Model(), "small": Model()}, ["64", "144"], {}, lambda name, gpu: name != "big" or gpu == "144"
    )
    assert placed == {"64": "small", "144": "big"}


def test_placing_again_changes_nothing():
    rng = random.Random(0)
    for _ in range(300):
        models = {name: Model(min_gpus=(low := rng.randint(0, 2)), max_gpus=low + rng.randint(1, 4)) for name in "abcd"}
        gpus = [str(index) for index in range(rng.randint(0, 12))]
        placed = place(models, gpus, {gpu: rng.choice("abcdx") for gpu in gpus})
        assert place(models, gpus, placed) == placed
        assert all(count <= models[name].max_gpus for name, count in Counter(placed.values()).items())


def test_a_new_gpu_goes_to_who_waits_then_to_who_refuses_most_then_to_who_has_least():
    models = {name: Model() for name in ("full", "many", "few", "refusing", "short", "waiting")}
    models |= {"full": Model(max_gpus=1), "short": Model(min_gpus=2)}
    counts = {"full": 1, "many": 3, "few": 1, "refusing": 5, "short": 1}
    assert by_need(models, counts, {"full": 99, "refusing": 7}) == ["waiting", "short", "refusing", "few", "many"]


def test_a_model_that_a_command_left_short_takes_a_free_gpu_but_no_others():
    models, before = {"a": Model(), "b": Model()}, {"0": "b", "1": "b"}
    assert place(models, ["0", "1"], before, no_preempt=["a"]) == before
    assert place(models, ["0", "1", "2"], before, no_preempt=["a"]) == before | {"2": "a"}
