import hashlib
import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

from pool.domain.weights import Download
from pool.node.weights.hub import blobs_of, missing_bytes
from tests import hub
from tests.in_process import run_pool
from tests.running import Pool, eventually

LONG = hub.REPOSITORIES["org/long"]["model.safetensors"]


def write_catalog(text):
    Path("models.toml").write_text(text)


def pulled(name):
    result = run_pool("pull", name, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["models"]


def test_it_goes_on_after_a_failure_and_fetches_a_shared_source_once(hub_server, monkeypatch):
    monkeypatch.setitem(hub.REPOSITORIES, "org/vast", hub.REPOSITORIES["org/small"] | {"model.safetensors": 10**16})
    write_catalog(
        '[models."org/gated"]\n[models."org/vast"]\n[models."org/small"]\n[models.twin]\nsource = "org/small"\n'
        'aliases = ["other"]\n[models.far]\nurls = ["http://127.0.0.1:9"]\n'
    )
    result = run_pool("pull", "--json")
    gated, vast, small, twin = json.loads(result.stdout)["models"]
    assert result.returncode == 1
    assert "HF_TOKEN" in gated["problem"]
    assert "make space" in vast["problem"]
    assert (small["state"], small["path"], hub_server.weights_fetched()) == ("downloaded", twin["path"], 1)

    hub_server.asked.clear()
    assert pulled("other") == [twin | {"state": "present"}]
    assert not hub_server.asked
    typo = run_pool("pull", "twim")
    assert (typo.returncode, typo.stderr) == (2, "The catalog has no model 'twim'. Did you mean twin?\n")


def test_a_killed_pull_resumes_within_a_file_and_two_pulls_fetch_the_rest_once(hub_server, tmp_path):
    pool = Pool(tmp_path, '[models."org/long"]\n')
    hub_server.flowing.clear()
    with pool.begin("pull", until="downloading") as killed:
        kept = eventually(hub_server.part_bytes)
        killed.send_signal(signal.SIGKILL)

    def weights_checked():
        return hub_server.asked.count(("HEAD", "/org/long/resolve/main/model.safetensors"))

    def release_when_both_download():
        try:  # each pull checks the file once to plan its download, and once more to begin it
            eventually(lambda: weights_checked() >= checked_before + 4)
        finally:
            hub_server.flowing.set()

    checked_before = weights_checked()
    with pool.begin("pull", until="downloading") as first, ThreadPoolExecutor(1) as thread:
        released = thread.submit(release_when_both_download)
        second = run_pool("pull")
        said = first.communicate()[0]
        released.result()

    assert (first.returncode, second.returncode) == (0, 0), (said, second)
    (resumed_at,) = hub_server.resumed_at
    assert kept <= resumed_at < len(LONG)
    assert hub_server.weights_fetched() == 2
    assert Path(said.split()[-1], "model.safetensors").read_bytes() == LONG


def test_a_damaged_part_is_deleted(hub_server, tmp_path):
    blobs = tmp_path / "hf/hub/models--org--small/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{hashlib.sha256(b'w' * 5000).hexdigest()}.part").write_bytes(bytes(100))
    write_catalog('[models."org/small"]\n')
    result = run_pool("pull")
    assert (result.returncode, hub_server.part_bytes()) == (1, 0)
    assert "does not match its checksum" in result.stderr


def test_what_is_missing_from_the_cache_is_fetched_again_and_a_folder_that_lacks_a_shard_is_refused(
    hub_server, tmp_path
):
    (tmp_path / "half").mkdir()
    for name in ("config.json", "model-1-of-2.safetensors"):
        (tmp_path / "half" / name).write_text("{}")
    write_catalog('[models."org/small"]\n[models.half]\nsource = "./half"\n')
    small, half = json.loads(run_pool("pull", "--json").stdout)["models"]
    assert "lacks some of its shards" in half["problem"]
    for name in ("model.safetensors", "tokenizer.json"):
        (path := Path(small["path"], name)).resolve().unlink()
        assert pulled("org/small") == [small]
        assert path.is_file()


def test_another_revisions_files_do_not_count_as_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (blobs := blobs_of("org/m")).mkdir(parents=True)
    for name in ("old", "new.part"):
        (blobs / name).write_bytes(random.randbytes(1 << 20))
    missing = missing_bytes(Download("org/m", "main", (), frozenset({"new"}), 3 << 20))
    assert missing == pytest.approx(2 << 20, rel=0.1)


@pytest.mark.parametrize("revision", ["v1", hub.COMMITS["v1"]])
def test_a_revision_is_downloaded_beside_main_and_then_found_in_the_cache(hub_server, revision):
    write_catalog(f'[models."org/small"]\n[models.pinned]\nsource = "org/small"\nrevision = "{revision}"\n')
    (newest,), (pinned,) = pulled("org/small"), pulled("pinned")
    assert pinned["state"] == "downloaded"
    assert [Path(it["path"], "model.safetensors").read_bytes()[:3] for it in (newest, pinned)] == [b"www", b"old"]
    hub_server.asked.clear()
    assert (pulled("pinned"), hub_server.asked) == ([pinned | {"state": "present"}], [])


def test_a_revision_that_does_not_exist_is_named_as_the_cause(hub_server):
    write_catalog('[models."org/small"]\nrevision = "v9"\n')
    result = run_pool("pull")
    assert (result.returncode, hub_server.weights_fetched()) == (1, 0)
    assert "has no such revision; correct revision" in result.stderr
