import os
from collections import Counter
from pathlib import Path

import pytest

from pool.config.schema import Config
from pool.control.resolver import Resolver
from pool.control.state import Fleet
from pool.domain.backend import Backend
from pool.engines.vllm.compile_caches import with_lasting_caches
from pool.node import logs
from pool.node.child import Child
from pool.node.engine_process import Instance
from pool.node.hardware.simulated import StubHost
from pool.node.preflight import storage
from pool.node.preflight.report import Level, ModelRead
from pool.node.weights import speed
from pool.scheduling.load_order import TURN_S, Waiting, next_turns
from pool.serve.deployment import Exit
from pool.store import target
from pool.store.folder import StateFolder
from tests.hub import CONFIG


def turns(waiting, reading_s=(), started="", limit=9):
    """A waiting card is its model's letter and a digit, with ! after a failed start."""
    cards = [Waiting(each[:2], each[0], "!" in each) for each in waiting.split()]
    return " ".join(next_turns(cards, reading_s, Counter(started), "abc", limit))


def test_first_replicas_come_first_in_catalog_order():
    assert turns("c1 c2 b1 a1 a2 a3") == "a1 b1 c1 a2 c2 a3"
    assert turns("a2 b2 c1", started="ab") == "c1 a2 b2"


def test_only_free_turns_are_given_and_a_hung_load_loses_its_own():
    assert turns("a1 b1", [5], limit=2) == "a1"
    assert turns("a1 b1", [5, 5, 5], limit=2) == ""
    assert turns("a1 b1", [TURN_S, 5], limit=2) == "a1"


def test_retries_come_last():
    assert turns("a1! a2 b1 b2") == "a2 b1 b2 a1"


def model_folder(folder, weight_bytes):
    folder.mkdir()
    (folder / "config.json").write_bytes(CONFIG)
    (folder / "model.safetensors").write_bytes(bytes(weight_bytes))


def fleet_of(tmp_path, backend):
    """Cards for a, a and b, with one turn among them. With no Ray, no launch is carried out."""
    model_folder(tmp_path / "m", 100)
    models = {"a": {"source": "m"}, "b": {"source": "m"}}
    config = Config.model_validate({"pool": {"vllm": "true", "parallel_loads": 1}, "models": models})
    state, lineup = StateFolder(tmp_path), Resolver(config, backend, tmp_path / "models.toml", {})
    state.run.mkdir()
    state.logs.mkdir()
    fleet = Fleet(StubHost(3, []), lineup, target.load(state.target), state, None)
    for card, name in zip(fleet.cards.values(), "aab", strict=True):
        card.assign(lineup.recipe(name, card.gpu))
    return fleet


async def launched(fleet, now):
    for _ in range(3):
        await fleet.step(now, lambda *_: None)
    return [not card.is_empty for card in fleet.cards.values()]


async def test_a_turn_passes_on_once_the_log_shows_the_weights_read(tmp_path):
    fleet = fleet_of(tmp_path, Backend.GPU)
    first, second, _ = fleet.cards.values()
    log, done = fleet.state.log(first.gpu.id), "Loading weights took 9.10 seconds"
    logs.append(log, done)  # by an earlier engine
    assert await launched(fleet, 1) == [True, False, False]
    assert second.detail == "waiting for its turn to read weights"
    assert "TORCHINDUCTOR_CACHE_DIR" in first.deployment.berth.launch().env

    logs.append(log, "starting vllm")
    engine = Child(["sleep", "60"], log)
    first.deployment.berth.put(Instance("1", str(tmp_path / "none"), os.getpid(), engine.pid))
    assert await launched(fleet, 2) == [True, False, False]
    logs.append(log, done)
    assert await launched(fleet, 3) == [True, False, True]
    assert await launched(fleet, 3 + TURN_S) == [True, True, True]
    await fleet.stop()


async def test_a_crashed_engine_waits_for_no_turn(tmp_path):
    fleet = fleet_of(tmp_path, Backend.GPU)
    list(fleet.cards.values())[1]._back_off(Exit.EARLY_CRASH, 0)
    assert await launched(fleet, 10) == [True, True, False]


async def test_stub_engines_take_no_turns(tmp_path):
    assert await launched(fleet_of(tmp_path, Backend.STUB), 1) == [True] * 3


@pytest.mark.parametrize(
    ("env", "inductor", "triton"),
    [
        ({"HOME": "/h"}, "/h/.cache/vllm/inductor", "/h/.cache/vllm/triton"),
        ({"XDG_CACHE_HOME": "/x", "TRITON_HOME": "/t"}, "/x/vllm/inductor", "/t/.triton/cache"),
        ({"VLLM_CACHE_ROOT": "/v", "TORCHINDUCTOR_CACHE_DIR": "/own"}, "/own", "/v/triton"),
    ],
)
def test_compile_caches_last_and_the_operators_variables_win(env, inductor, triton):
    assert with_lasting_caches(env) == env | {"TORCHINDUCTOR_CACHE_DIR": inductor, "TRITON_CACHE_DIR": triton}


def examined(tmp_path, *names):
    return storage.examine(
        Config.model_validate({"models": {name: {"source": f"./{name}"} for name in names}}), tmp_path
    )


def test_one_read_of_a_disk_gives_the_times_of_all_its_models(tmp_path, monkeypatch):
    model_folder(tmp_path / "large", 20_000_000)
    model_folder(tmp_path / "small", 1_000_000)
    monkeypatch.setattr(speed, "bytes_per_s", lambda paths: 1e6)
    report = examined(tmp_path, "small", "large", "absent")
    assert [each.result for each in report.findings] == [Level.PASSED]
    assert [each.read_s for each in report.models] == [1, 20, None]
    assert storage.judge(Path("/nfs"), 2e8, "m", 70 * 10**9).result is Level.WARNING


def test_nothing_to_read_is_not_a_pass(tmp_path):
    model_folder(tmp_path / "tiny", 100)
    assert examined(tmp_path, "absent").models == [ModelRead("absent")]
    assert [examined(tmp_path, name).findings[0].result for name in ("absent", "tiny")] == [Level.NOT_RUN] * 2


def test_the_read_stops_at_its_bound(tmp_path, monkeypatch):
    model_folder(tmp_path / "m", 4097)
    monkeypatch.setattr(speed, "MAX_BYTES", 2 * 4097)
    weights = tmp_path / "m/model.safetensors"
    assert speed.bytes_per_s([weights, weights, tmp_path / "never opened"]) > 0
