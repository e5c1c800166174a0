"""Adapters, a shared GPU and a group, in a whole pool.

These always run on the stub. They also run on real vLLM, through Ray Serve, when POOL_VLLM names a CPU build.
"""

import json
import os
import signal

import httpx
import numpy as np
import psutil
import pytest

from tests.running import Pool, eventually

VLLM = os.environ.get("POOL_VLLM")
LAYERS, HIDDEN, RANK = 30, 576, 8
BASE = '[sla]\nttft_s = 30\n[models.base]\nsource = "HuggingFaceTB/SmolLM2-135M"\ncontext_length = 512\n'
CATALOG = f"""{BASE}
[models.embed]
source = "sentence-transformers/all-MiniLM-L6-v2"
task = "embed"
gpu_share = 0.4
max_gpus = 1
[models.rerank]
source = "cross-encoder/ms-marco-MiniLM-L6-v2"
task = "rerank"
gpu_share = 0.4
max_gpus = 1
"""

pytestmark = pytest.mark.timeout(1200)


def adapter(folder, name, seed):
    """Writes an adapter with random weights that are large enough to change the answer, and returns its table."""
    rng, header, data = np.random.default_rng(seed), {}, b""
    for layer in range(LAYERS):
        for part, shape in (("A", (RANK, HIDDEN)), ("B", (HIDDEN, RANK))):
            values = rng.normal(0, 0.08, shape).astype("<f4").tobytes()
            key = f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{part}.weight"
            header[key] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
            data += values
    (path := folder / f"{name}-{seed}").mkdir(exist_ok=True)
    text = json.dumps(header).encode()
    (path / "adapter_model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": ["q_proj"]}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return f'[models.{name}]\nbase = "base"\nsource = "{path}"\n'


@pytest.fixture(
    scope="module",
    params=["--stub", pytest.param("--cpu", marks=pytest.mark.skipif(not VLLM, reason="POOL_VLLM is not set"))],
)
def pool(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalog")
    tables = [adapter(folder, name, seed) for seed, name in enumerate(("one", "two"))]
    pool = Pool(folder, CATALOG + "".join(tables), request.param == "--cpu", POOL_VLLM=VLLM or "")
    pool.tables = tables
    with pool.up(request.param, "2", wait_s=600):
        yield pool


def answer(pool, model):
    body = {"model": model, "prompt": "The capital of France is", "temperature": 0, "max_tokens": 24}
    found = httpx.post(f"{pool.status()['url']}/v1/completions", json=body, timeout=120).raise_for_status().json()
    assert found["model"] == model
    return found["choices"][0]["text"]


def engines(pool):
    return {it["model"]: it["engine_pid"] for it in pool.status()["replicas"]}


def apply(pool, text, *flags):
    (pool.folder / "models.toml").write_text(text)
    return pool.do("apply", *flags)


def test_an_embedder_and_a_reranker_share_one_gpu(pool):
    assert sorted(map(sorted, pool.gpus("models"))) == [["base"], ["embed", "rerank"]]
    assert pool.client().embeddings.create(model="embed", input="an apple").data[0].embedding
    body = {"model": "rerank", "query": "an apple", "documents": ["a chair", "an apple tree"]}
    assert httpx.post(f"{pool.status()['url']}/v1/rerank", json=body, timeout=60).json()["results"][0]["index"] == 1
    assert "--kv-cache-memory-bytes" in psutil.Process(engines(pool)["embed"]).cmdline()
    shared = next(gpu["id"] for gpu in pool.status()["gpus"] if len(gpu["models"]) == 2)
    logs = [json.loads(pool.do("logs", name, "--json"))["names"] for name in (shared, "rerank")]
    assert [sorted(logs[0]), logs[1]] == [[f"{shared}-embed", f"{shared}-rerank"], [f"{shared}-rerank"]]


def test_each_adapter_has_its_own_answer_which_survives_a_kill_of_the_engine(pool):
    before = [answer(pool, name) for name in ("base", "one", "two")]
    assert len(set(before)) == 3
    os.kill(killed := engines(pool)["base"], signal.SIGKILL)
    eventually(lambda: engines(pool)["base"] not in (None, killed) and pool.status()["ready"], 600)
    assert [answer(pool, name) for name in ("base", "one", "two")] == before


def test_apply_replaces_adds_and_drops_an_adapter_in_the_running_engine(pool):
    running, before = engines(pool), {name: answer(pool, name) for name in ("one", "two")}
    apply(pool, CATALOG + adapter(pool.folder, "one", 7) + pool.tables[1].replace("models.two", "models.three"))
    assert answer(pool, "one") != before["one"] and answer(pool, "three") == before["two"]
    assert "two" not in [model.id for model in pool.client().models.list()] and engines(pool) == running


def test_a_replica_of_two_gpus_serves(pool):
    """SmolLM2 has 9 heads, which two GPUs cannot divide."""
    (pool.folder / "models.toml").write_text(BASE + "gpus_per_replica = 2")
    assert pool.ray == ("cannot divide its 9 attention heads" in pool.run("apply", "--dry-run").stderr)
    apply(pool, '[sla]\nttft_s = 30\n[models.pair]\nsource = "distilbert/distilgpt2"\ngpus_per_replica = 2')
    assert pool.gpus("models", "group") == [(["pair"], [0, 1])] * 2 and answer(pool, "pair")
    command = psutil.Process(engines(pool)["pair"]).cmdline()
    assert command[command.index("--tensor-parallel-size") + 1] == "2"
