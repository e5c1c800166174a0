"""`pool selftest` on stub pools: a sound one that has customers and secrets, and one with a fault on each GPU."""

import io
import json

from tests.running import HELLO, Pool, eventually

SECRETS = {
    "hub token": "hf_abcdefghijklmnopqrstuvwx",
    "plain variable": "tangerine-4711",
    "model's variable": "walnut-0815",
    "flag": "marzipan-2291",
    "inside a flag": "lavender-3377",
    "customer": "Initech",
    "adapter's customer": "globex",
    "prompt": "my diagnosis is lupus",
}
SOUND = f"""
[models.chat-8b]
min_gpus = 2
context_length = 512
sla.tokens_per_s = 150  # With so high a pace, the runs of load are short.
price = {{ input = 1, output = 1 }}
env = {{ LICENCE = "{SECRETS["model's variable"]}", VLLM_ROCM_USE_AITER = 0 }}
vllm_args = ["--hf-token", "{SECRETS["flag"]}", "--additional-config", '{{"id": "{SECRETS["inside a flag"]}"}}']
[models."globex/support"]
base = "chat-8b"
[models.embed-1b]
task = "embed"
[models.later-1b]
min_gpus = 0
"""
FAULTS = {
    "garbage-when-long": "long prompt",
    "broken-tools": "tool calls",
    "no-prefix-cache": "prefix cache",
    "small-cache": "cache size",
    "slow": "speed",
}


def results_of(ran):
    document = json.loads(ran.stdout)
    assert ran.returncode == (0 if document["passed"] else 1)
    return {check["name"]: check for check in document["checks"]}


def failed(checks):
    return {name for name, check in checks.items() if check["result"] == "failed"}


def test_a_sound_pool_passes_asks_first_and_reports_no_secret(tmp_path, monkeypatch):
    pool = Pool(tmp_path, SOUND, HF_TOKEN=SECRETS["hub token"], WHATEVER=SECRETS["plain variable"])
    pool.key = pool.create_key(SECRETS["customer"])
    with pool.up("--stub", "3"):
        pool.client().chat.completions.create(model="chat-8b", messages=HELLO)
        monkeypatch.setattr("sys.stdin", io.StringIO())
        asked = pool.run("selftest")
        assert (asked.returncode, "--yes" in asked.stderr, "chat-8b will get rising load" in asked.stdout) == (
            1,
            True,
            True,
        )
        assert pool.run("selftest", "--model", "caht-8b").returncode == 2
        assert failed(results_of(pool.run("selftest", "--model", "later-1b", "--json", "-y"))) == {"later-1b: replicas"}

        leak = " ".join([*SECRETS.values(), pool.key])
        with next(pool.state.glob("logs/GPU-*0.log")).open("a") as log:
            log.write(f"ERROR 01-01 10:00:00 [core.py:12] ValueError: {leak}\n{leak}\n")
        (pool.state / "logs/probe.log").write_text(leak.replace(SECRETS["prompt"], "resuming"))
        del pool.env["WHATEVER"]  # Only the pool's process has it now.
        monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
        checks = results_of(pool.run("selftest", "--seconds", "1", "--json", "--report", "report.json"))

        assert failed(checks) == set()
        passed = ("answers", "tool calls", "long prompt", "prefix cache", "cache size", "speed")
        assert {checks[name]["result"] for name in ("sensors", "fabric", *(f"chat-8b: {it}" for it in passed))} == {
            "passed"
        }
        assert (checks["globex/support: answers"]["result"], checks["later-1b: replicas"]["result"]) == (
            "passed",
            "not run",
        )
        assert checks["chat-8b: load within the SLA"]["figures"]["concurrency"] > 0
        assert all(checks["chat-8b: throughput"]["figures"].values()) and checks["embed-1b: throughput"]["figures"]
        assert (pool.model("chat-8b")["admitted"], "selftest" in pool.do("usage", "--csv")) == (1, False)

    text = (tmp_path / "report.json").read_text()
    assert [what for what, secret in (SECRETS | {"key": pool.key}).items() if secret.lower() in text.lower()] == []
    report = json.loads(text)
    assert (report["version"], report["passed"], len(report["topology"]["gpus"])) == (1, True, 3)
    assert all(
        kept in text for kept in ("[core.py:12] ... ValueError", "resuming", "VLLM_ROCM_USE_AITER=0", "adapter-1")
    )


def test_each_planted_fault_fails_its_own_check(tmp_path):
    catalog = "".join(f"[models.{name}-8b]\nmax_gpus = 1\ncontext_length = 4096\n" for name in (*FAULTS, "garbage"))
    plants = [
        *(f"{index}={fault}" for index, fault in enumerate(FAULTS)),
        "5=garbage",
        "6=narrow-link",
        "0,1=corrupt-copies",
    ]
    with Pool(tmp_path, catalog).up("--stub", "7", *(f"--plant={it}" for it in plants), wait_s=0) as pool:
        eventually(lambda: "Partly ready" in pool.output)
        checks = results_of(pool.run("selftest", "--json"))
        assert pool.client().models.list().data and "garbage-8b" not in [it.id for it in pool.client().models.list()]
        assert "garbage, such as '!!!" in pool.do("logs", "5")
    expected = {f"{fault}-8b: {check}" for fault, check in FAULTS.items()}
    assert failed(checks) == expected | {"garbage-8b: replicas", "preflight: #6 GPU-57ab000000000006", "fabric"}
