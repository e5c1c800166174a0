import asyncio
import itertools
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import Load, RequestSpec
from pool.config import models_file
from pool.control.cost_saver import CostSaver
from pool.control.resolver import catalog_of, resolve
from pool.domain.backend import Backend
from pool.domain.desired import DesiredReplica, DesiredState
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica, State
from pool.engines.stub import setup
from pool.errors import PoolError
from pool.node.hardware.simulated import StubHost
from pool.store import costs
from pool.store.folder import StateFolder
from router.protocol import Sla
from tests.running import ROOT

JOB = '[[job]]\nmodel = "large"\nprompt_tokens = 2048\noutput_tokens = 256\n'
AGENTS = '[[job]]\nmodel = "large"\nruns_per_minute = 0.5\n'


@pytest.fixture
def plan(pool):
    def run(text, *args):
        Path("jobs.toml").write_bytes(text.encode())
        return pool("plan", "jobs.toml", *(args or ["--json"]))

    return run


def test_the_plan_is_the_fewest_gpus_that_meet_the_sla(plan):
    found = plan(JOB + "users = 30").json
    assert found["promise_kept"] and 3 <= found["gpus"] <= 5
    assert (found["basis"], found["models"][0]["costs"]["basis"]) == ("projected", "projected")
    assert "34 leaves no grace" in found["models"][0]["notes"][0]
    fewer = plan(f"{JOB}users = 30\ngpus = {found['gpus'] - 1}")
    assert fewer.status == 1 and fewer.json["models"][0]["jobs"][0]["refused_share"] > 0.01


def test_the_7b_model_gives_the_rate_that_it_was_fitted_to_and_30_gpus_take_22_kw(plan):
    found = plan(JOB.replace("large", "7b-fp4") + "users = 3840\ngpus = 30").json
    assert found["output_tokens_per_s"] == pytest.approx(30 * 4653, rel=0.05)
    assert (found["power_kw"], found["models"][0]["simulated_gpus"]) == (22, 1)
    assert found["models"][0]["notes"] == ["Its size is a guess from its name."]


def test_jobs_share_a_model_and_take_their_own_price_or_the_catalogs(plan):
    Path("models.toml").write_text('[models.a]\nsource = "70b-fp8"\naliases = ["large"]\nprice = { output = 2 }')
    found = plan(f"{JOB}rate = 0.1\nprice = {{ input = 1 }}\n{JOB.replace('large', 'A')}users = 1").json
    ((by_rate, by_users),) = (model["jobs"] for model in found["models"])
    assert by_rate["revenue_usd_per_hour"] == pytest.approx(360 * 2048 / 1e6, rel=1e-3)
    assert by_users["revenue_usd_per_hour"] == pytest.approx(3600 * by_users["output_tokens_per_s"] * 2e-6, rel=0.01)
    assert found["gpus"] == 1


def test_agent_runs_share_a_model_with_requests_and_pay_less_for_cached_tokens(plan):
    agents = AGENTS + "context_tokens = 8192\nprice = { input = 1, cached_input = 0 }\n"
    found = plan(f"{agents}{JOB.replace('256', '8')}rate = 0.01").json
    coders, others = found["models"][0]["jobs"]
    runs = coders["agents"]
    assert (found["gpus"], others["agents"], runs["died"]) == (1, None, 0) and runs["finished"] == runs["offered"] > 5
    assert coders["requests_per_s"] == pytest.approx(0.5 / 60 * 18)
    assert 0 < coders["revenue_usd_per_hour"] < 0.2 * 3600 * coders["requests_per_s"] * 3200 / 1e6


def test_too_few_gpus_for_agents_are_reported_with_the_fates_of_the_runs(plan, monkeypatch):
    monkeypatch.setattr("pool.planning.trial.BURST_RUNS", 20)
    ran = plan(AGENTS.replace("0.5", "1000") + "context_tokens = 32768\ngpus = 1", "--config", str(models_file.SHIPPED))
    assert ran.status == 1 and "AGENT JOB (PROJECTED)" in ran.out and "were refused and" in ran.out


def test_agents_that_outgrow_the_context_are_told_how_to_shrink(plan):
    Path("models.toml").write_text('[models.large]\nsource = "70b-fp8"\ncontext_length = 32768')
    ran = plan(AGENTS)
    assert ran.status == 1 and "set context_tokens = 32768" in ran.json["models"][0]["problem"]


def test_the_example_marks_its_figures_however_it_was_saved(plan):
    text = (ROOT / "examples/jobs.toml").read_text()
    ran = plan("\ufeff" + text.replace("\n", "\r\n\r\n"), "--config", str(models_file.SHIPPED))
    totals = [line for line in ran.out.splitlines() if line.startswith(("GPUs", "Output", "Power", "Revenue"))]
    assert ran.status == 0 and len(totals) == 4 and all(line.endswith("(projected)") for line in totals)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (JOB.replace("large", "480b-fp8"), "does not fit"),
        (JOB.replace("2048", "30000"), "served as flex"),
        (JOB.replace("2048", "12000"), "too little margin"),
        (JOB.replace("2048", "200000"), "context holds 131,072"),
        ("sla.tokens_per_s = 100\n" + JOB, "one stream alone"),
    ],
)
def test_a_job_that_no_number_of_gpus_would_serve_exits_1(plan, text, said):
    ran = plan(text + "users = 1")
    (model,) = ran.json["models"]
    assert (ran.status, model["gpus"]) == (1, None) and said in model["problem"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "1 to 32 jobs"),
        (JOB, "either users"),
        (AGENTS + "users = 1", "either users"),
        (AGENTS + "prompt_tokens = 1", "their own lengths"),
        (AGENTS.replace("large", "embed"), "cannot serve agents"),
        (JOB.replace("prompt_tokens", "users"), "prompt_tokens is missing"),
        (JOB + "users = 1\ncontext_tokens = 8192", "is for agent runs"),
        (JOB + "Users = 1", "Did you mean users?"),
        (JOB + "rate = nan", "finite"),
        (JOB + "users = 1000000", "100000"),
        (JOB.replace("[[job]]", "[job]") + "users = 1", "two brackets"),
        (JOB.replace("output_tokens", "users"), "output_tokens is missing"),
        (JOB.replace("large", "embed") + "users = 1", "Remove output_tokens"),
        (f"{JOB}users = 1\n{JOB}users = 1\ngpus = 2", "same gpus"),
        (f"version = 2\n{JOB}users = 1", "reads version 1"),
        (f'card = "mi308x"\n{JOB}users = 1', "speed of one MI308X is not known"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(plan, text, said):
    ran = plan(text)
    assert ran.status == 2 and said in ran.err


@pytest.fixture(scope="module")
def learned():
    """Returns what a router learns about the 70B model on the stub's timing."""
    flags = ["serve", "llama-3.3-70b", "--kv-cache-dtype=fp8", "--max-num-batched-tokens=1024"]
    simulation = Simulation([Engine(*setup.hardware(setup.parse_flags(flags)))], Sla())
    simulation.run(
        Load(itertools.cycle([RequestSpec(2048, 256), RequestSpec(500, 300), RequestSpec(3000, 100)]), 120, users=6)
    )
    return simulation.admission.profile.save()


@pytest.fixture
def path(tmp_path):
    return StateFolder(tmp_path).costs


def save(path, learned, *more_gpus):
    """Saves the costs as a pool would whose 70B model runs on a simulated GPU, and on these."""
    catalog, gpus = (
        catalog_of(models_file.load(models_file.SHIPPED), Backend.STUB, models_file.SHIPPED, {}),
        StubHost(1).gpus(),
    )
    gpus += more_gpus
    desired = [DesiredReplica(resolve(catalog, "llama-3.3-70b", gpu), (gpu.id,)) for gpu in gpus]
    replicas = {each.id: Replica(each, 0, State.READY) for each in desired}
    state = PoolState(DesiredState(catalog), {gpu.id: gpu for gpu in gpus}, replicas=replicas)
    saver = CostSaver(state, {"llama-3.3-70b": {desired[0].spec.kind_on(gpus[0]): learned}}, path)
    saver.note_setups()
    asyncio.run(saver.save())
    return costs.load(path)


def test_only_a_real_engines_costs_for_the_same_model_and_gpu_type_count_as_measured(plan, path, learned):
    (kept,) = save(path, learned)
    assert json.loads(path.read_text())["version"] == 1

    def planned(entry, head=""):
        path.unlink()
        costs.update(path, [entry])
        found = plan(f"{head}\n{JOB}users = 6\ngpus = 1").json
        return found["models"][0]["costs"]["basis"], found["output_tokens_per_s"]

    basis, projected = planned(kept)
    assert (kept.setup.backend, basis) == ("stub", "projected")
    real = replace(kept, setup=replace(kept.setup, backend="gpu"))
    assert planned(real) == ("measured", pytest.approx(projected, rel=0.05))
    assert planned(replace(real, costs=replace(real.costs, step_s=real.costs.step_s / 2)))[1] > 1.2 * projected
    assert planned(real, 'card = "mi325x"')[0] == "projected"
    for other in ({"source": "org/other"}, {"vllm_args": ()}):
        assert planned(replace(real, setup=replace(real.setup, **other))) == ("projected", projected)


def test_a_fresh_start_does_not_replace_what_a_busy_pool_learned(path, learned):
    (kept,) = save(path, learned)
    costs.update(path, [replace(kept, timed_prompt_tokens=5000)])
    assert costs.load(path) == [kept]


def test_costs_learned_on_one_gpu_type_are_not_kept_for_another(path, learned):
    (kept,) = save(path, learned, Gpu("b", "MI300X", memory_bytes=192 << 30))
    assert kept.setup.card != "MI300X"


def test_a_broken_costs_file_is_named_and_does_not_stop_a_plan(plan, path, learned):
    path.mkdir()
    with pytest.raises(PoolError, match=r"costs\.json"):
        save(path, learned)
    ran = plan(JOB + "users = 1")
    assert ran.status == 0 and "costs.json" in ran.json["notes"][0]


WIDE = """
[models.coder]
source = "480b-a35b-fp8"
gpus_per_replica = 4
[models.small]
source = "8b-fp8"
gpu_share = 0.5
price = { input = 1, output = 1 }
[models.tuned]
base = "small"
price = { input = 3, output = 3 }
[models.guard]
source = "1b"
gpu_share = 0.25
"""


def light_jobs(*models):
    return "".join(f'[[job]]\nmodel = "{it}"\nrate = 0.5\nprompt_tokens = 500\noutput_tokens = 50\n' for it in models)


def test_a_plan_counts_whole_groups_packs_shares_and_runs_adapters_on_their_base(plan):
    Path("models.toml").write_text(WIDE)
    result = plan(light_jobs("coder", "small", "tuned", "guard")).json
    assert [(it["model"], it["gpus"]) for it in result["models"]] == [("coder", 4), ("small", 1), ("guard", 1)]
    assert (result["gpus"], result["promise_kept"]) == (5, True)
    base, tuned = (job["revenue_usd_per_hour"] for job in result["models"][1]["jobs"])
    assert tuned == pytest.approx(3 * base) and "1/2 of its speed" in " ".join(result["models"][1]["notes"])
    assert "Set gpus to a multiple of 4" in plan(light_jobs("coder") + "gpus = 6").err
