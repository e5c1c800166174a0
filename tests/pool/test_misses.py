"""Every miss is counted in every figure, and the figures show conversations."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from typer.testing import CliRunner

from pool.admin.client import AdminClient
from pool.cli import app
from pool.domain.status import Status, UrlStatus
from pool.store import ledger
from pool.telemetry.families import for_prometheus
from pool.telemetry.metrics import Metrics
from pool.telemetry.traces import Traces
from router.protocol import ModelLoad, Outcome, Record, Usage
from tests.control.fakes import now
from tests.control.harness import VirtualPool, catalog
from tests.release.interface import RELEASE
from tests.virtual_time import VirtualTimeLoop

ID = "0" * 31 + "1"
QUICK = Record(ID, Outcome.COMPLETED, "m", "GPU-1", ttft_s=0.02, in_time=True, duration_s=1, queue_s=0)
IN_ROUTER = Record(ID, Outcome.ABANDONED, "m", ttft_s=5, never_started=True, in_time=False, duration_s=6, upload_s=1)


def like(record, **changes):
    return msgspec.structs.replace(record, **changes)


ON_REPLICA = like(IN_ROUTER, replica="GPU-1", queue_s=0.1, predicted_ttft_s=0.2)
TURN = like(QUICK, conversation="c0ffee", turn=3, protected=True, slices=4)
each_miss = pytest.mark.parametrize("miss", [IN_ROUTER, ON_REPLICA, like(ON_REPLICA, outcome=Outcome.FAILED)])


def status_after(records):
    async def run():
        pool = await VirtualPool(catalog(m='urls = ["http://engine.test"]'), 0).start()
        pool.router.model_loads["m"] = ModelLoad(conversations=7)
        pool.plane.traffic.count(records, lost=0, now=now())
        urls = [UrlStatus("u", "m", True, "", conversations=7)]
        status = Status(True, "stub", "", "", 1, 1, 0, [], urls, [pool.model("m")], verdict=pool.verdict())
        await pool.kill()
        return status

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(run())


def metrics_after(records):
    (metrics := Metrics()).count(records)
    text = for_prometheus(metrics.families(status_after(records))).decode()
    lines = (line.replace('gen_ai_request_model="m"', "").replace("{,", "{") for line in text.splitlines())
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("POOL_STATE_DIR", str(tmp_path))
    return tmp_path / "ledger.db"


def write(path, record):
    (entries := ledger.Entries()).add(record)
    with closing(ledger.for_writing(path)) as book:
        book.write(entries)


def why(request_id=ID):
    return json.loads(CliRunner().invoke(app, ["why", request_id, "--json"]).stdout)["explanation"]


@each_miss
def test_twelve_clients_that_give_up_are_twelve_misses(miss):
    records = [QUICK] + [miss] * 12
    (model,) = status_after(records).models
    assert (model.late, model.recent.late, model.ttft_p99_s, model.ttft_p99_all_s) == (12, 12, 5, 5)
    assert (model.recent.verdict, model.recent.why) == ("broken", "12 of 13 first tokens took over 2 s")
    metrics = metrics_after(records)
    assert [metrics[f'pool_promise_{name}_total{{pool_target="ttft"}}'] for name in ("missed", "judged")] == [12, 13]


def test_misses_count_however_many_requests_ended_just_before_them():
    (model,) = status_after([QUICK] * 5000 + [ON_REPLICA] * 100).models
    assert (model.late, model.ttft_p99_s, model.recent.verdict) == (100, 5, "broken")


def test_a_stream_that_is_left_behind_the_pace_is_a_miss(path):
    write(path, left := like(QUICK, outcome=Outcome.ABANDONED, on_pace=False))
    recent = status_after([left]).models[0].recent
    assert (recent.verdict, recent.on_pace_share, why()["missed"]) == ("broken", 0, "the target for the pace")


def test_the_printed_status_shows_misses_and_conversations(path, monkeypatch):
    monkeypatch.setattr(AdminClient, "status", lambda _: status_after([IN_ROUTER] * 12))
    lines = [" ".join(line.split()) for line in CliRunner().invoke(app, ["status"]).stdout.splitlines()]
    assert {"u m ready 7", "m 1 0 0 7 0 0 0 12 5.00 s 5.00 s"} <= set(lines)
    assert lines[0] == "The SLA is broken."
    assert lines[1].startswith("ERROR: m: 12 of 12 first tokens took over 2 s.") and f"`pool why {ID}`" in lines[1]


SLOW = like(QUICK, ttft_s=5.8, in_time=False, duration_s=7, predicted_ttft_s=0.2, ttft_target_s=2, pace_target=30)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"beside": 5}, "the engine on GPU-1 stalled, or was much slower than predicted, beside 5 other requests"),
        ({"lost_replica": "GPU-0"}, "GPU-0 failed or stalled"),
        ({"queue_s": 5}, "it waited in the router"),
        ({"queue_s": 5, "protected": True}, "no replica had room"),
        ({"predicted_ttft_s": 6}, "enforce = false"),
        ({"predicted_cached_tokens": 900, "usage": Usage(1000, 0, 5)}, "no longer had the prompt's prefix"),
    ],
)
def test_why_gives_the_miss_the_target_and_the_likely_cause(path, changes, cause):
    write(path, like(SLOW, **changes))
    assert why()["missed"] == "the target for the first token, 2 s: 5.800 s" and cause in why()["likely_cause"]


def test_why_gives_the_pace_of_a_slow_stream(path):
    write(path, like(SLOW, ttft_s=1, in_time=True, on_pace=False, usage=Usage(9, 0, 61)))
    assert why()["missed"] == "the target for the pace, 30 tokens/s: it got about 10.0"
    assert "decoded slowly" in why()["likely_cause"]


@pytest.mark.parametrize("own_id", ["Order 66/a'; --", "f" * 32])
def test_why_finds_the_newest_request_with_the_callers_own_id(path, own_id):
    for request_id in ("0" * 31 + digit for digit in "123"):
        write(path, like(QUICK, id=request_id, client_request_id=own_id, replica=request_id))
    assert (why(own_id)["went_to"], why(own_id)["earlier_ids"]) == ("0" * 31 + "3", f"{'0' * 31}2, {ID}")


def test_a_ledger_of_format_2_is_read_and_then_migrated(path):
    write(path, like(TURN, in_time=False))
    with closing(sqlite3.connect(path)) as database:
        database.execute("DROP INDEX by_client_request_id")
        for column in ("client_request_id", "ttft_target_s", "pace_target"):
            database.execute(f"ALTER TABLE details DROP COLUMN {column}")
        database.execute("PRAGMA user_version = 2")
    before = why()
    assert CliRunner().invoke(app, ["why", "mine"]).exception.exit_status == 2
    write(path, like(QUICK, id="2" * 32, client_request_id="mine"))
    assert (why(), why("mine")["client_id"]) == (before, "mine")


def test_why_does_not_blame_the_first_model_for_a_turn_that_stayed_on_its_fallback(path):
    write(path, like(TURN, fell_back_from="first"))
    assert why()["model"] == "m, in place of first, because its conversation was there"


@each_miss
def test_why_says_that_no_first_token_came(path, miss):
    write(path, miss)
    told = why()
    assert (told["missed"], told["tier"]) == ("the target for the first token", "standard")
    assert told["first_token"].startswith("none came in 5.000 s")


@pytest.mark.parametrize(
    ("miss", "stages"),
    [
        (IN_ROUTER, ["queue"]),
        (ON_REPLICA, ["queue", "first token"]),
        (like(ON_REPLICA, ttft_s=3, never_started=False), ["queue", "first token", "decode"]),
    ],
)
def test_a_trace_shows_the_miss_and_only_the_stages_that_began(miss, stages):
    traces = Traces(Resource({}), SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    traces.add(like(miss, traceparent=f"00-{ID}-{ID[16:]}-01", ended_at=100))
    *children, whole = exporter.get_finished_spans()
    assert ([it.name for it in children], whole.attributes["pool.missed"]) == (stages, "ttft")


def test_metrics_count_conversations_their_turns_and_slices():
    metrics = metrics_after([QUICK, TURN, TURN, like(IN_ROUTER, protected=True)])
    starts = "in_time", "late", "unjudged"
    assert [metrics[f'pool_protected_turns_total{{pool_start="{start}"}}'] for start in starts] == [2, 1, 0]
    assert (metrics["pool_model_conversations{}"], metrics["pool_prefill_slices_total{}"]) == (7, 8)


def test_the_releases_ledger_is_explained_and_then_takes_conversations(path):
    shutil.copy(next(RELEASE.rglob("ledger.db")), path)
    with closing(sqlite3.connect(path)) as database:
        assert "conversation" not in why(database.execute("SELECT id FROM requests").fetchone()[0])
        write(path, TURN)
        assert why()["conversation"] == "turn 3 of c0ffee; protected, so admission could not refuse it"
        assert why()["prefill"].startswith("in 4 slices")
        database.execute("DELETE FROM requests")
        assert database.execute("SELECT count(*) FROM details").fetchone()[0] == 0
