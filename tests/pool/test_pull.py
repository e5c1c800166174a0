import hashlib
import json
import random
import signal
from pathlib import Path

import pytest
from huggingface_hub import constants

from pool.domain.weights import Download
from pool.node.weights.hub import blobs_of, missing_bytes
from tests import hub
from tests.running import Pool, eventually

LONG = hub.REPOSITORIES["org/long"]["model.safetensors"]


@pytest.fixture
def server(tmp_path):
    with hub.serving(tmp_path / "hf") as server:
        server.pool = lambda catalog: Pool(tmp_path, catalog, **server.env)
        server.part_bytes = lambda: sum(part.stat().st_size for part in tmp_path.rglob("*.part"))
        server.weights_fetched = lambda: sum(how == "GET" and ".safetensors" in path for how, path in server.asked)
        yield server


def test_it_goes_on_after_a_failure_and_fetches_a_shared_source_once(server, monkeypatch):
    monkeypatch.setitem(hub.REPOSITORIES, "org/vast", hub.REPOSITORIES["org/small"] | {"model.safetensors": 10**16})
    pool = server.pool(
        '[models."org/gated"]\n[models."org/vast"]\n[models."org/small"]\n[models.twin]\nsource = "org/small"\n'
        'aliases = ["other"]\n[models.far]\nurls = ["http://127.0.0.1:9"]\n'
    )
    result = pool.run("pull", "--json")
    gated, vast, small, twin = json.loads(result.stdout)["models"]
    assert result.returncode == 1
    assert "HF_TOKEN" in gated["problem"]
    assert "make space" in vast["problem"]
    assert (small["state"], small["path"], server.weights_fetched()) == ("downloaded", twin["path"], 1)

    server.asked.clear()
    assert json.loads(pool.do("pull", "other", "--json"))["models"] == [twin | {"state": "present"}]
    assert not server.asked
    typo = pool.run("pull", "twim")
    assert (typo.returncode, typo.stderr) == (2, "The catalog has no model 'twim'. Did you mean twin?\n")


def test_a_killed_pull_resumes_within_a_file_and_two_pulls_fetch_the_rest_once(server):
    pool = server.pool('[models."org/long"]\n')
    server.flowing.clear()
    with pool.begin("pull", until="downloading") as killed:
        kept = eventually(server.part_bytes)
        killed.send_signal(signal.SIGKILL)
    with pool.begin("pull", until="downloading") as first, pool.begin("pull", until="downloading") as second:
        server.flowing.set()
        said = [each.communicate()[0] for each in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), said
    (resumed_at,) = server.resumed_at
    assert kept <= resumed_at < len(LONG)
    assert server.weights_fetched() == 2
    assert Path(said[0].split()[-1], "model.safetensors").read_bytes() == LONG


def test_a_damaged_part_is_deleted(server, tmp_path):
    blobs = tmp_path / "hf/hub/models--org--small/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{hashlib.sha256(b'w' * 5000).hexdigest()}.part").write_bytes(bytes(100))
    result = server.pool('[models."org/small"]\n').run("pull")
    assert (result.returncode, server.part_bytes()) == (1, 0)
    assert "does not match its checksum" in result.stderr


def test_what_is_missing_from_the_cache_is_fetched_again_and_a_folder_that_lacks_a_shard_is_refused(server, tmp_path):
    (tmp_path / "half").mkdir()
    for name in ("config.json", "model-1-of-2.safetensors"):
        (tmp_path / "half" / name).write_text("{}")
    pool = server.pool('[models."org/small"]\n[models.half]\nsource = "./half"\n')
    small, half = json.loads(pool.run("pull", "--json").stdout)["models"]
    assert "lacks some of its shards" in half["problem"]
    for name in ("model.safetensors", "tokenizer.json"):
        (path := Path(small["path"], name)).resolve().unlink()
        assert json.loads(pool.do("pull", "org/small", "--json"))["models"] == [small]
        assert path.is_file()


def test_another_revisions_files_do_not_count_as_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (blobs := blobs_of("org/m")).mkdir(parents=True)
    for name in ("old", "new.part"):
        (blobs / name).write_bytes(random.randbytes(1 << 20))
    missing = missing_bytes(Download("org/m", "main", (), frozenset({"new"}), 3 << 20))
    assert missing == pytest.approx(2 << 20, rel=0.1)
