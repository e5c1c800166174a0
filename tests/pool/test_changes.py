"""The decisions behind changes and healing, with no process."""

from dataclasses import dataclass

import pytest

from pool.config.diff import differences
from pool.config.schema import Config, Model
from pool.control.controllers.repair import EccTrend
from pool.control.reconciler import Standing
from pool.domain.gpu import Errors
from pool.scheduling.placement import by_need, place
from pool.scheduling.rollout import Planner


@dataclass(frozen=True)
class EngineSpec:
    model: str

    def fit_error(self, gpu):
        return self.model == "big" and gpu == "small"


@dataclass(eq=False)
class Card:
    gpu: str
    recipe: EngineSpec | None = None
    standing: Standing = Standing.MEMBER
    is_ready: bool = True

    @property
    def is_free(self):
        return self.recipe is None


def plan(cards, *moves, needed=("a", "b", "big"), lack_of_room=lambda planned: []):
    planner, by_name = Planner(cards, needed, lack_of_room), {card.gpu: card for card in cards}
    steps = [step for name, model in moves for step in planner.plan(by_name[name], model and EngineSpec(model))]
    return [f"{it.card.gpu}={it.recipe.model if it.recipe else ''}{'!' * it.outage}" for it in steps]


A = EngineSpec("a")


@pytest.mark.parametrize(
    ("cards", "moves", "expected"),
    [
        ([Card("0", A), Card("1", A), Card("2")], [("0", "a"), ("1", "a")], ["0=a", "1=a"]),
        ([Card("0", A), Card("1")], [("0", "a")], ["1=a", "0=a", "1="]),
        ([Card("0", A), Card("1")], [("0", "b")], ["1=a", "0=b"]),
        ([Card("0", A)], [("0", "a")], ["0=a!"]),
        ([Card("0", A), Card("1", A)], [("0", None), ("1", None)], ["0=", "1=!"]),
        ([Card("0", A), Card("1", A, is_ready=False)], [("0", "a")], ["0=a!"]),
        ([Card("0", A, is_ready=False)], [("0", None)], ["0="]),
        ([Card("0", A), Card("1", None, Standing.REMOVED)], [("0", "a")], ["1=a", "0=a", "1="]),
        ([Card("0", A), Card("1", None, Standing.REMOVED)], [("0", None)], ["0=!"]),
        ([Card("0", A), Card("1", None, Standing.REMOVED), Card("2")], [("0", "a")], ["2=a", "0=a", "2="]),
        ([Card("0", EngineSpec("big")), Card("small")], [("0", "big")], ["0=big!"]),
        ([Card("0", A), Card("1")], [("1", "b"), ("0", "a")], ["1=b", "0=a!"]),
        ([Card("0", EngineSpec("dropped"))], [("0", "a")], ["0=a"]),
    ],
)
def test_only_a_last_replica_needs_a_stand_in_and_without_one_it_is_an_outage(cards, moves, expected):
    assert plan(cards, *moves) == expected


@pytest.mark.parametrize(("model", "expected"), [("a", ["0=a!"]), ("b", ["0=b!"]), (None, ["1=a", "0="])])
def test_a_stand_in_needs_room_for_its_kv_tiers_after_the_step_too(model, expected):
    def lack_of_room(planned):
        return sum(map(bool, planned.values())) > 1

    assert plan([Card("0", A), Card("1")], ("0", model), lack_of_room=lack_of_room) == expected


def test_a_new_card_goes_to_who_waits_then_to_who_refuses_most_then_to_who_has_least():
    models = {name: Model() for name in ("full", "many", "few", "refusing", "short", "waiting")}
    models |= {"full": Model(max_gpus=1), "short": Model(min_gpus=2)}
    counts = {"full": 1, "many": 3, "few": 1, "refusing": 5, "short": 1}
    assert by_need(models, counts, {"full": 99, "refusing": 7}) == ["waiting", "short", "refusing", "few", "many"]


def test_a_model_that_a_command_left_short_takes_a_free_card_but_no_others():
    models, before = {"a": Model(), "b": Model()}, {"0": "b", "1": "b"}
    assert place(models, ["0", "1"], before, content=["a"]) == before
    assert place(models, ["0", "1", "2"], before, content=["a"]) == before | {"2": "a"}


def test_a_difference_names_each_key_and_keeps_variables_secret():
    old = Config.model_validate({"models": {"a": {"env": {"KEY": "old-secret"}}, "b": {}}})
    changed = {"env": {"KEY": "new-secret"}, "sla": {"ttft_s": 2.0}}
    new = Config.model_validate({"pool": {"port": 9}, "models": {"a": changed, "c": {}}})
    assert list(differences(old, new)) == [
        "~ pool: port 8000 -> 9 (at the next `pool up`)",
        "- model b",
        "~ a: env changes KEY",
        '~ a: sla {} -> {"ttft_s": 2.0}',
        "+ model c",
    ]


def test_corrected_errors_raise_the_alarm_only_when_they_come_quickly():
    trend = EccTrend()
    assert not any(trend.alarm(Errors(5000 + minute, 0), 60 * minute) for minute in range(600))
    assert not trend.alarm(Errors(0, 0), 36_000)  # a reset
    assert "rose by 100" in trend.alarm(Errors(100, 0), 36_060)
    assert "1 uncorrectable" in EccTrend().alarm(Errors(0, 1), 0)
