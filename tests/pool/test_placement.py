import json
import random
from collections import Counter

import pytest

from pool.config.schema import Model
from pool.errors import PoolError
from pool.scheduling.placement import place
from pool.store import target, versioned

MODELS = {"a": Model(min_gpus=2), "b": Model(), "c": Model(max_gpus=1)}


@pytest.mark.parametrize(("cards", "expected"), [(1, "a"), (3, "aab"), (4, "aabc"), (5, "aabcb"), (8, "aabcbaba")])
def test_minimums_are_met_in_file_order_and_the_rest_is_spread_evenly(cards, expected):
    assert "".join(place(MODELS, list("01234567"[:cards]), {}).values()) == expected


def test_cards_beyond_every_maximum_stay_free():
    assert place({"c": MODELS["c"]}, ["0", "1"], {}) == {"0": "c"}


def test_assignments_follow_the_card_and_not_its_position():
    before = place(MODELS, list("01234"), {})
    assert place(MODELS, list("43210"), before) == before


def test_a_new_model_takes_only_a_card_that_another_can_spare():
    models = {"new": Model(), **MODELS}
    assert place(models, list("0123"), dict(zip("0123", "aabc", strict=True))) == dict(zip("0123", "aabc", strict=True))
    assert Counter(place(models, list("01234"), dict(zip("01234", "aabcb", strict=True))).values())["new"] == 1


def test_a_model_gets_only_cards_that_it_fits():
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


def test_format_1_of_the_target_opens(tmp_path):
    path = tmp_path / "target.json"
    path.write_text('{"version": 1, "assignments": {"GPU-1": "a"}}')
    assert target.load(path).assignments == {"GPU-1": "a"}
    versioned.save(path, target.load(path))
    assert json.loads(path.read_text())["version"] == 2
    assert target.load(path) == target.Target(2, {"GPU-1": "a"}, removed=set(), quarantined={})


@pytest.mark.parametrize(("content", "cure"), [('{"version": 3}', "Upgrade"), ('{"vers', "Restore it")])
def test_a_target_that_cannot_be_read_is_an_error_with_a_cure(tmp_path, content, cure):
    (tmp_path / "target.json").write_text(content)
    with pytest.raises(PoolError, match=cure):
        target.load(tmp_path / "target.json")
