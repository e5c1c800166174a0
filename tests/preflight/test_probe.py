"""Runs the probe as real processes. The tests that need PyTorch run only if POOL_VLLM names a CPU build of vLLM."""

import os
import sys

import pytest

from pool.config.schema import Config, PoolTable
from pool.engines.vllm.command import python_of_engine
from pool.errors import UsageError
from pool.node.hardware.amd import AmdHost
from pool.node.hardware.simulated import CpuHost
from pool.node.preflight.report import Level
from tests.running import eventually, survivors
from tests.sysfs import attach

VLLM = os.environ.get("POOL_VLLM")
needs_torch = pytest.mark.skipif(not VLLM, reason="POOL_VLLM is not set")

# Corrupts one element of PyTorch's result in every test that involves the slot named in FAULTY.
SABOTAGE = """
import os, sys, torch
slots, faulty = os.environ["SLOTS"].split(), os.environ["FAULTY"]
def damaged(real, result_of):
    def call(*args, **options):
        result = real(*args, **options)
        result_of(result, args).view(-1)[-1] += 1
        return result
    return call
if faulty in slots:
    if os.environ["FAULT"] == "peer":
        torch.Tensor.copy_ = damaged(torch.Tensor.copy_, lambda result, args: args[0])
    elif os.environ["FAULT"] == "matmul":
        torch.matmul = damaged(torch.matmul, lambda result, args: result)
    elif sys.orig_argv[2] == "collective" and slots[int(sys.orig_argv[4])] == faulty:
        real = torch.distributed.all_reduce
        def all_reduce(values):
            values[-1] += 1
            real(values)
        torch.distributed.all_reduce = all_reduce
"""


class Slots(CpuHost):
    def visible(self, gpus):
        return {"SLOTS": " ".join(gpu.id[-1] for gpu in gpus)}


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def results(report, check):
    return [each.result for gpu in report.gpus for each in gpu.findings if each.check == check]


@needs_torch
async def test_healthy_slots_pass_with_gloo(examine):
    report = await examine(CpuHost(3), vllm=VLLM)
    assert [results(report, check) for check in ("compute", "peer", "collective")] == [[Level.PASSED] * 3] * 3
    assert len(report.pairs) == 3 and all(pair.gb_per_s > 0 for pair in report.pairs)


@needs_torch
@pytest.mark.parametrize(
    ("fault", "check", "said"),
    [
        ("matmul", "compute", "1 of 16,384 entries"),
        ("peer", "peer", "bytes of a peer copy were wrong"),
        ("reduce", "collective", "1 of 262,147 sums"),
    ],
)
async def test_a_planted_corruption_is_caught_and_blamed_on_its_slot(
    examine, tmp_path, monkeypatch, fault, check, said
):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    for name, value in {"PYTHONPATH": str(tmp_path), "FAULTY": "1", "FAULT": fault}.items():
        monkeypatch.setenv(name, value)
    report = await examine(Slots(3), vllm=VLLM)
    assert results(report, check) == [Level.PASSED, Level.FAILED, Level.PASSED]
    assert said in report.gpus[1].at(Level.FAILED)[0].detail


async def test_a_probe_that_hangs_is_killed_with_its_children(examine, tmp_path):
    for node in (1, 2):
        attach(tmp_path / "sys", node, unique_id=node, bus=0x10 * node + 3)
    python = script(
        tmp_path / "python",
        f"""#!/bin/sh
case $ROCR_VISIBLE_DEVICES in *2) trap '' TERM; sleep 600 & echo $$ $! >{tmp_path}/pids; wait;; esac
echo 'probe answer: {{"outcome": "passed"}}'
""",
    )
    report = await examine(AmdHost(tmp_path / "sys"), probe_python=python, probe_timeout_s=2)
    assert results(report, "compute") == [Level.PASSED, Level.FAILED]
    assert "killed after 2 s" in report.gpus[1].at(Level.FAILED)[0].detail
    eventually(lambda: not survivors(map(int, (tmp_path / "pids").read_text().split())))


async def test_a_python_without_pytorch_is_named_and_fails_no_gpu(examine):
    report = await examine(CpuHost(2), probe_python=f"{sys.executable} -S -E")
    assert (report.ok, results(report, "compute")) == (True, [Level.NOT_RUN] * 2)
    assert "cannot import PyTorch" in report.gpus[0].findings[5].detail


def test_the_engines_python_is_found_from_its_command(tmp_path):
    def found(**settings):
        return python_of_engine(Config(pool=PoolTable(**settings)))

    python = script(tmp_path / "env/python", "")
    assert found(vllm=script(tmp_path / "named/vllm", f"#!{python}\n")) == [python]
    assert found(vllm=script(tmp_path / "env/vllm", "#!/bin/sh\n")) == [python]
    assert found(vllm=f"{python} -m vllm.entrypoints.cli.main") == [python]
    assert found(vllm=script(tmp_path / "alone/vllm", "#!/bin/sh\n")) is None
    with pytest.raises(UsageError, match="probe_python"):
        found(probe_python="no-such-python")
