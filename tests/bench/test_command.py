import socket
from functools import partial

import pytest

from tests.in_process import command_in
from tests.running import Pool


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr("resource.setrlimit", lambda *_: None)  # a changed file limit would outlast the test
    return partial(command_in(tmp_path, monkeypatch), "bench")


def test_compare_runs_live_with_no_set_up_and_draws_every_side(tmp_path):
    flags = "--compare", "--model", "tiny-1b", "--input=20", "--output=4", "--seconds=1", "--plot=a.svg"
    result = Pool(tmp_path).run("bench", *flags)
    assert result.returncode == 0, result.stderr
    for said in ("On stub engines", "admission off", "admission on", "tuned cap"):
        assert said in result.stdout and said in (tmp_path / "a.svg").read_text()


def test_a_simulated_comparison_shows_the_sla_missed_and_met(bench):
    report = bench("--compare", "--simulate", "--replicas=1", "--seconds=30", "--json").json
    assert report["source"] == "simulated"
    assert [(run["promise_kept"], run["refused"] > 0) for run in report["runs"]] == [
        (False, False),
        *[(True, True)] * 2,
    ]
    _, on, capped = report["runs"]
    assert on["cap"] is None and capped["cap"] and capped["good_requests_per_s"] > 0.85 * on["good_requests_per_s"]


def test_simulated_agent_runs_are_scaled_to_the_context_and_all_accounted_for(bench):
    flags = "agents", "--simulate", "--replicas=1", "--turns=3", "--context=8192", "--seconds=60", "--runs-per-minute=4"
    report = bench(*flags, "--json").json
    (load,) = report["loads"]
    assert (report["source"], report["scale"]) == ("simulated", pytest.approx(0.06, abs=0.001))
    assert load["finished"] == load["offered"] == load["short_turns"]["count"] / 2 and load["cached_share"] > 0.5
    assert "6% of their tokens" in bench(*flags).out


def test_the_search_ends_beside_a_load_that_is_not_carried(bench):
    report = bench("interactive", "--simulate", "--replicas=1", "--seconds=40", "--json").json
    labels = [run["label"] for run in report["runs"]]
    best, following = report["runs"][labels.index(report["highest_carried"]) :][:2]
    assert int(following["label"].split()[1]) == int(best["label"].split()[1]) + 1
    assert best["promise_kept"] and best["refused"] == 0 < following["refused"]


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        ([], 1, "--simulate or --compare"),
        (["--rate=1", "--concurrency=2"], 2, "not both"),
        (["--simulate", "--concurrency=1.5"], 2, "whole numbers"),
        (["--simulate", "--model=embed"], 2, "does not generate"),
        (["--simulate", "--model=480b-fp8"], 1, "does not fit"),
        (["--simulate", "--plot=a.gif"], 2, ".png"),
        (["agents", "--rate=1"], 2, "does not take --rate"),
        (["--simulate", "--turns=3"], 2, "pool bench agents"),
        (["agents", "--simulate", "--runs-per-minute=1000"], 2, "2,000 agent runs"),
        (["agents", "--simulate", "--runs-per-minute=0.001"], 2, "No run begins"),
        (["--url=localhost"], 2, "http://"),
        (["--url=http://127.0.0.1:PORT"], 1, "Cannot reach"),
    ],
)
def test_a_mistake_is_named_before_any_run(bench, args, status, said):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = bench(*(arg.replace("PORT", str(unused.getsockname()[1])) for arg in args))
    assert (result.status, said in result.err, "Traceback" in result.err) == (status, True, False)
