"""One running pool, seen through Prometheus, OTLP, `pool why`, a terminal and a browser."""

import contextlib
import json
import re
import signal
import socket
import subprocess
from urllib.parse import urlencode
from urllib.request import urlopen

import openai
import pytest
from playwright.sync_api import expect

from pool.domain.verdict import Condition
from tests.running import ROOT, Pool, eventually
from tests.system.browser import PHONE, dashboard, look, needs

NAME = '<img src=x onerror=alert(1)>[bold]"\\'
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
LONG = [{"role": "user", "content": "word " * 600}]
OTHERS = (
    '[models."org/Group-8B"]\ngpus_per_replica = 2\nmax_gpus = 2\n[models.shared-1b]\ngpu_share = 0.5\nmax_gpus = 1\n'
)
OTHERS += "".join(f'[models."acme/An-Adapter-With-A-Long-Name-{it}"]\nbase = "org/Group-8B"\n' for it in range(57))


@pytest.fixture(scope="module")
def pool(tmp_path_factory, collector):
    with socket.create_server(("127.0.0.1", 0)) as dead_bmc:
        bmc = f'[bmc]\nurl = "http://127.0.0.1:{dead_bmc.getsockname()[1]}"\nuser = "a"\npassword_env = "BMC"\n'
        catalog = f'{bmc}[models.{json.dumps(NAME)}]\nsource = "m-70b-fp8"\nmax_gpus = 1\n{OTHERS}'
        env = collector.env | {"OTEL_SERVICE_NAME": "ours", "OTEL_METRIC_EXPORT_INTERVAL": "500", "BMC": "x"}
        with (pool := Pool(tmp_path_factory.mktemp("watching"), catalog, **env)).up(
            "--stub", "30", "--plant", "7=narrow-link"
        ):
            chat = pool.client().chat.completions
            traced = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
            pool.answers = [
                chat.create(model=NAME, messages=LONG, max_tokens=4, extra_headers=it) for it in (traced, {})
            ]
            for index in range(20):
                with pytest.raises(openai.NotFoundError):
                    chat.create(model=f"guess-{index}", messages=LONG)
            pool.ops_url = pool.status()["ops_url"]
            yield pool


def scraped(pool):
    with urlopen(f"{pool.ops_url}/metrics") as response:
        return response.read().decode()


def test_metrics_count_each_request_and_hold_no_callers_word(pool):
    text = scraped(pool)
    assert re.search(r"^gen_ai_server_time_to_first_token_seconds_count{.*} 2.0$", text, re.MULTILINE)
    assert 'pool_requests_total{gen_ai_request_model="",pool_outcome="invalid",pool_tier="standard"} 20.0' in text
    assert "guess" not in text and "pool_host_power_watts " not in text


@needs("promtool")
def test_promtool_passes_the_metrics_and_the_rules_use_only_those_that_exist(pool):
    subprocess.run(["promtool", "check", "metrics"], input=scraped(pool), text=True, check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/system/alerts_test.yaml"], check=True)
    rules = (ROOT / "deploy/alerts.yaml").read_text()
    assert set(re.findall(r"\bpool_\w+", rules)) <= set(re.findall(r"\bpool_\w+", scraped(pool)))
    alerted = {word for words in re.findall(r'pool_condition=~?"(.*?)"', rules) for word in words.split("|")}
    assert {it for it in Condition if it.severity == "critical"} <= alerted <= set(Condition)


@needs("prometheus")
def test_prometheus_scrapes_the_pool_and_alerts_on_the_quarantine(pool, tmp_path):
    job = {"job_name": "gpu-pool", "static_configs": [{"targets": [pool.ops_url.removeprefix("http://")]}]}
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "config.yaml").write_text(json.dumps(config | {"rule_files": [str(ROOT / "deploy/alerts.yaml")]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def found(query):
        with (
            contextlib.suppress(OSError),
            urlopen(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as it,
        ):
            return [each["metric"] for each in json.load(it)["data"]["result"]]

    flags = "--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path) as prometheus:
        try:
            (alert,) = eventually(lambda: found("ALERTS"))
            assert (alert["alertname"], alert["hw_id"]) == ("PoolGpuQuarantined", "GPU-57ab000000000007")
            assert NAME in [it["gen_ai_request_model"] for it in found("pool_model_ready_replicas == 1")]
        finally:
            prometheus.kill()


def test_a_trace_continues_the_callers_and_metrics_arrive_by_otlp(pool, collector):
    spans = eventually(lambda: len(found := collector.trace(TRACE)) == 4 and found)
    request, stages = spans[f"chat {NAME}"], [spans[name] for name in ("queue", "first token", "decode")]
    assert request.parent_span_id.hex() == PARENT and {each.parent_span_id for each in stages} == {request.span_id}
    moments = [moment for each in stages for moment in (each.start_time_unix_nano, each.end_time_unix_nano)]
    assert [request.start_time_unix_nano, *moments] == sorted([request.start_time_unix_nano, *moments])
    attributes = {each.key: each.value.string_value or each.value.int_value for each in request.attributes}
    assert (attributes["pool.request_id"], attributes["gen_ai.usage.output_tokens"]) == (pool.answers[0]._request_id, 4)
    assert not eventually(lambda: collector.trace(pool.answers[1]._request_id))[f"chat {NAME}"].parent_span_id
    assert "ours" in [each.value.string_value for each in collector.resources[0].attributes]

    def first_tokens():
        metric = collector.metrics.get("gen_ai.server.time_to_first_token")
        return metric and sum(point.count for point in metric.histogram.data_points)

    assert eventually(lambda: first_tokens() == 2)


def test_why_explains_a_request_and_the_log_has_its_line(pool):
    first, second = pool.answers
    told = json.loads(pool.do("why", second.id, "--json"))
    assert (
        told["cached_tokens"] == second.usage.prompt_tokens_details.cached_tokens > 0 < told["predicted_cached_tokens"]
    )
    assert 0 < told["ttft_s"] < told["duration_s"] and told["predicted_ttft_s"] > 0
    assert re.search(
        rf"Went to +GPU-57ab000000000000: it was the only.*Trace +{TRACE}", pool.do("why", first._request_id), re.S
    )
    assert [pool.run("why", each).returncode for each in ("0" * 32, "'; --")] == [1, 2]
    lines = eventually(lambda: pool.do("logs", "requests").splitlines())
    assert json.loads(lines[0])["request_id"] == first._request_id


def test_the_terminal_shows_names_as_text_until_ctrl_c(pool):
    pool.env["COLUMNS"] = "200"
    watch = pool.begin("status", "--watch", until="A GPU is quarantined")
    assert any(re.match(f"{re.escape(NAME)} +kept", line) for line in watch.stdout)
    assert any("failed: #7: link" in line for line in watch.stdout)
    watch.send_signal(signal.SIGINT)
    assert (watch.communicate() and watch.returncode) == 0


@needs("chromium")
def test_the_dashboard_leads_from_60_models_to_30_gpus_by_keyboard_and_by_tap(pool):
    pool.client().chat.completions.create(model=NAME, messages=LONG, max_tokens=1)
    with dashboard(pool.ops_url) as page:
        expect(page.locator("h1.warning")).to_have_text("A GPU is quarantined")
        assert [each.locator(".tile").count() for each in page.locator(".socket").all()] == [15, 15]
        expect(page.locator(".tile.is-warning")).to_contain_text("or try another slot")
        expect(page.locator("#events")).to_contain_text(f"#0: ready {NAME}")
        assert (page.locator("a.row").count(), page.locator("a.row:visible").count()) == (60, 10)
        for text in ("group of #", "shared-1b 50%", "adapter of org/Group-8B", "2 GPUs in each replica"):
            expect(page.locator("#figures")).to_contain_text(text)
        look(page, "overview")

        page.get_by_label("Find a model").fill("ONERROR")
        expect(page.locator("a.row .name")).to_have_text(NAME)
        for key in ("Tab", "Enter"):
            page.keyboard.press(key)
        detail = page.locator("dialog")
        expect(detail.locator(".chart").first.locator(".key")).to_have_text(["standard tier", "target 2 s"])
        assert detail.locator(".chart").first.locator(".time").count() >= 2
        look(page, "model")
        page.keyboard.press("Tab")
        with page.expect_response("**/view?*"):  # A refresh keeps the focus.
            pass
        page.keyboard.press("Enter")
        expect(detail.locator("h2")).to_have_text("GPU #0 ready")
        expect(detail.locator(".replicas")).to_contain_text(NAME)
        assert page.locator("main img, dialog img").count() == 0
        page.keyboard.press("Escape")
        expect(page.locator("a.row")).to_be_focused()
        page.locator("#filter").evaluate("it => { it.value = 'name-56'; it.dispatchEvent(new Event('input')) }")
        page.locator("a.row").focus()
        page.locator("#filter").evaluate("it => { it.value = ''; it.dispatchEvent(new Event('input')) }")
        expect(page.locator("a.row").last).to_be_focused()  # The focus has followed its model into the fold.

        page.set_viewport_size(PHONE)
        page.locator(".tile.is-warning").tap()
        expect(detail.locator(".findings li").first).to_contain_text("link failedthe PCIe link")
        look(page, "gpu")
        page.go_back()
        expect(detail).to_be_hidden()
