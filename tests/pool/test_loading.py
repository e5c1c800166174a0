"""Compile caches, and the speed of the disk that holds the weights."""

from pathlib import Path

import pytest

from pool.config.schema import Config
from pool.engines.vllm.compile_caches import with_lasting_caches
from pool.node.preflight import storage
from pool.node.preflight.report import Level, ModelRead
from pool.node.weights import speed
from tests.hub import CONFIG


def model_folder(folder, weight_bytes):
    folder.mkdir()
    (folder / "config.json").write_bytes(CONFIG)
    (folder / "model.safetensors").write_bytes(bytes(weight_bytes))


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
