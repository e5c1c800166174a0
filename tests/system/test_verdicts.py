"""One pool goes through every verdict, and the browser, `pool status` and the metrics agree on each.

A verdict looks back five minutes, so each step adds a worse trouble to the earlier ones.
"""

import contextlib
import os
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import openai
import pytest
from playwright.sync_api import expect

from tests.running import HELLO, Pool, eventually, stream_of, stub_engine
from tests.system.browser import dashboard, look, needs

CHAT, OTHER = "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic", "Qwen/Qwen3-8B"
CATALOG = f"""[sla]
tokens_per_s = 0
[models."{CHAT}"]
vllm_args = ["--max-num-seqs", "1"]
[models."{OTHER}"]
max_gpus = 1
"""

pytestmark = needs("chromium")


@pytest.fixture
def pool(tmp_path):
    pool = Pool(tmp_path, CATALOG)
    pool.allow_engines(0)
    with pool.up("--stub", "3", wait_s=0):
        eventually(lambda: pool.run("status").returncode == 0)
        yield pool


@pytest.fixture
def page(pool):
    with dashboard(pool.status()["ops_url"]) as page:
        yield page


def test_each_verdict(pool, page):
    check_starting(pool, page)
    check_partly_ready(pool, page)
    check_it_is_green_only_once_a_caller_has_been_served(pool, page)
    check_a_crashed_engine(pool, page)
    check_refusing_advises_the_command_that_gives_this_model_a_replica(pool, page)
    check_stalled_requests_and_then_their_clients_timeouts(pool, page)
    check_a_hung_router(pool, page)
    check_a_lost_pool(page)
    check_stopping_raises_no_alarm(pool, page)


def shows(pool, page, condition, severity, headline, text=""):
    """Waits for a verdict, and returns the panel that shows it."""
    eventually(lambda: (it := pool.status()["verdict"])["condition"] == condition and text in str(it["concerns"]))
    with urlopen(f"{page.url}metrics") as response:
        assert f'pool_verdict{{pool_condition="{condition}"}} 1.0' in response.read().decode()
    assert pool.do("status").startswith(f"{headline}.\n")
    page.reload()
    return shown(page, severity, headline, text)


def shown(page, severity, headline, text):
    expect(page.locator(f"h1.{severity}")).to_have_text(headline)
    expect(panel := page.locator(".verdict")).to_contain_text(text)
    assert page.title() == f"{headline} · gpu-pool"
    look(page, panel.get_attribute("data-condition"))
    return panel


def check_starting(pool, page):
    shows(pool, page, "starting", "neutral", "Starting", "0 of 3 replicas are ready")


def check_partly_ready(pool, page):
    pool.allow_engines(1)
    shows(pool, page, "partly_ready", "warning", "Partly ready", "1 of 3 replicas are ready")


def check_it_is_green_only_once_a_caller_has_been_served(pool, page):
    pool.allow_engines(3)
    shows(pool, page, "idle", "neutral", "Ready, with no recent live answers")
    pool.client().chat.completions.create(model=CHAT, messages=HELLO, max_tokens=2)
    shown(page, "good", "The SLA holds", "")  # The page follows with no reload.
    shows(pool, page, "kept", "good", "The SLA holds")


def check_a_crashed_engine(pool, page):
    gpu, pid = next(it[1:] for it in pool.gpus("model", "id", "engine_pid") if it[0] == CHAT)
    os.kill(pid, signal.SIGKILL)
    panel = shows(pool, page, "engine_down", "warning", "An engine is down", "its engine was killed")
    expect(page.locator("#events")).to_contain_text(f"{CHAT} on {gpu}: its engine was killed")
    assert (command := panel.locator(".command").inner_text()) == f"pool logs {gpu}"
    assert "starting" in pool.do(*command.split()[1:])
    pool.allow_engines(99)
    pool.until_ready()


def check_refusing_advises_the_command_that_gives_this_model_a_replica(pool, page):
    client = pool.client()
    with stream_of(client, CHAT, 9000), stream_of(client, CHAT, 9000), pytest.raises(openai.RateLimitError):
        client.chat.completions.create(model=CHAT, messages=HELLO)
    panel = shows(pool, page, "refusing", "warning", "Requests are being refused", "requests found no room")
    pool.do(*shlex.split(panel.locator(".command").inner_text())[1:])
    assert pool.model(CHAT)["ready_replicas"] == 3


def check_stalled_requests_and_then_their_clients_timeouts(pool, page):
    def wait_in_vain(_):
        with contextlib.suppress(openai.APITimeoutError):
            client.chat.completions.create(model="remote", messages=HELLO, stream=True, timeout=5, extra_headers=own)

    client, own = pool.client(), {"x-request-id": "order 66/a"}
    with stub_engine(pool.folder) as (url, engine), ThreadPoolExecutor(3) as threads:
        remote = f'[models.remote]\nurls = ["{url}"]\nsla = {{ ttft_s = 1 }}\n'
        (pool.folder / "models.toml").write_text(CATALOG + remote)
        pool.do("apply")
        engine.signal(signal.SIGSTOP)
        threads.map(wait_in_vain, range(3))
        shows(pool, page, "stalled", "critical", "Requests are stalled", "3 of 3 open requests are overdue")
        threads.shutdown()
        engine.signal(signal.SIGCONT)
        panel = shows(pool, page, "broken", "critical", "The SLA is broken", "3 of 3 first tokens took over 1 s")
        told = pool.do(*panel.locator(".command").first.inner_text().split()[1:])
        assert "the target for the first token, 1 s: none came in" in told and "stalled" in told
        assert "Earlier ids" in pool.do("why", "order 66/a")
        (pool.folder / "models.toml").write_text(CATALOG)
        pool.do("apply")


def check_a_hung_router(pool, page):
    os.kill(pool.status()["router_pid"], signal.SIGSTOP)
    page.reload()
    shown(page, "critical", "The router does not answer", "pool logs router")
    eventually(lambda: "router_restarted" in str(pool.status()["verdict"]["concerns"]))


def check_a_lost_pool(page):
    page.context.set_offline(True)
    page.evaluate("location.hash = 'again'")  # This ends the request that is already waiting.
    shown(page, "critical", "Lost the pool", "The figures below are from")
    page.context.set_offline(False)
    page.goto(page.url.partition("#")[0])


def check_stopping_raises_no_alarm(pool, page):
    expect(page.locator("#figures")).to_be_visible()
    with stream_of(pool.client(), OTHER, 9000):
        pool.process.terminate()
        shown(page, "neutral", "Stopping", "Running ones get 30 s")
        assert [it["condition"] for it in pool.status()["verdict"]["concerns"]] == ["stopping"]
    shown(page, "neutral", "Stopped", "pool up")
