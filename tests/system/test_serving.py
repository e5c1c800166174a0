"""A stub pool with the shipped catalog, as an operator and a caller see it."""

import json
import os
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.running import HELLO, Pool, eventually, stream_of, survivors


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Pool(tmp_path_factory.mktemp("shipped")).up("--stub", "2") as pool:
        yield pool


@pytest.fixture
def pool(shared):
    shared.until_ready()
    return shared


def test_with_no_file_it_serves_the_shipped_catalog_and_says_so(pool):
    eventually(lambda: "curl " in pool.output)
    for said in ("uses the shipped catalog", "Waiting for a GPU: gemma-3-27b,", f"Ready at {pool.status()['url']}/v1"):
        assert said in pool.output
    client = pool.client()
    assert [model.id for model in client.models.list()] == ["gpt-oss-120b", "llama-3.3-70b"]
    assert "stub" in client.chat.completions.create(model="large", messages=HELLO).choices[0].message.content
    with pytest.raises(openai.InternalServerError, match="pool add-gpu"):
        client.chat.completions.create(model="small", messages=HELLO)
    assert "No move would gain" in pool.do("advise")


def test_status_lists_each_replica_and_the_ops_port_shows_the_same(pool):
    status = pool.status()
    replicas = sorted((it["gpus"], it["model"], it["state"], it["engine_pid"]) for it in status["replicas"])
    assert replicas == [([gpu["id"]], gpu["model"], "ready", gpu["engine_pid"]) for gpu in status["gpus"]]
    assert status["router_pids"] == [status["router_pid"], *(it["pid"] for it in status["router"]["workers"])]
    assert len(status["router_pids"]) == 2
    for path, accept in (("/status", "*/*"), ("/", "application/json")):
        with urllib.request.urlopen(urllib.request.Request(status["ops_url"] + path, headers={"accept": accept})) as it:
            assert json.load(it)["replicas"] == status["replicas"]
    assert status["gpus"][1]["id"] in pool.do("status")


def test_logs_are_found_by_id_index_or_address(pool):
    gpu = pool.status()["gpus"][1]
    for name in (gpu["id"].lower(), "1", gpu["pci_address"]):
        assert "It plays llama-3.3-70b" in pool.run("logs", name).stdout
    unknown = pool.run("logs", "../target")
    assert (unknown.returncode, gpu["id"] in unknown.stderr) == (2, True)


def test_a_burst_gets_through_as_flex_and_status_counts_it(pool):
    client, before = pool.client(), pool.model("llama-3.3-70b")
    client.chat.completions.create(model="large", messages=HELLO, max_tokens=1)

    def ask(index):
        messages = [{"role": "user", "content": f"{index} " + "word " * 2000}]
        return client.chat.completions.create(model="large", messages=messages, max_tokens=2, service_tier="flex")

    with ThreadPoolExecutor(12) as threads:
        assert all(each.choices for each in threads.map(ask, range(12)))
    after = pool.model("llama-3.3-70b")
    assert (after["flex"] - before["flex"], after["refused"]) == (12, 0)
    assert after["ttft_p99_all_s"] > 2 > after["ttft_p99_s"]


def test_bench_finds_the_pool_and_says_that_its_engines_are_stubs(pool):
    report = json.loads(
        pool.do("bench", "--json", "--seconds", "2", "--input", "50", "--output", "5", "--unstreamed", "0.5")
    )
    (run,) = report["runs"]
    assert (report["source"], report["model"], run["failed"]) == ("stub", "gpt-oss-120b", 0)
    assert run["served"] == run["sent"] > 0 and run["ttft_s"]["p50"] > 0


def test_a_second_pool_needs_its_own_state_folder_and_port(pool, tmp_path):
    assert "already running" in pool.run("up", "--stub", "1").stderr
    taken = Pool(tmp_path).run("up", "--stub", "1", "--port", pool.status()["url"].rpartition(":")[2])
    assert (taken.returncode, "is in use" in taken.stderr) == (1, True)


def test_a_killed_router_returns_with_what_it_had_learned_and_no_model_is_reloaded(pool):
    before, client = pool.status(), pool.client()
    os.kill(before["router_pid"], signal.SIGKILL)
    eventually(lambda: not survivors([before["router_pid"]]))
    assert client.chat.completions.create(model="large", messages=HELLO, max_tokens=1).usage.completion_tokens == 1
    assert pool.gpus("engine_pid") == [gpu["engine_pid"] for gpu in before["gpus"]]
    # 10,000 tokens start in time on this model. A router that had forgotten its costs would take them for too many.
    long = [{"role": "user", "content": "word " * 10_000}]
    raw = client.chat.completions.with_raw_response.create(model="gpt-oss-120b", messages=long, max_tokens=1)
    assert raw.headers["x-pool-tier"] == "standard"


def test_a_frozen_engine_breaks_its_stream_visibly_and_is_replaced(pool):
    other, frozen = pool.gpus("engine_pid")
    stream = stream_of(pool.client(), "large", 10_000)
    os.kill(frozen, signal.SIGSTOP)
    with pytest.raises(openai.APIError, match="engine failed"):
        list(stream)
    eventually(lambda: not survivors([frozen]) and frozen not in pool.gpus("engine_pid"))
    pool.until_ready()
    assert (pool.gpus("engine_pid")[0], pool.model("llama-3.3-70b")["in_flight"]) == (other, 0)
