"""An engine's command line, its process and its log."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import jinja2
import pytest

from pool.config.schema import Config, Model
from pool.config.vllm_flags import flag_value
from pool.domain.backend import Backend
from pool.engines.vllm.command import arguments, environment
from pool.node import engine_process, logs
from pool.node.child import Child
from pool.node.engine_process import EngineProcess, Launch, ReplicaFiles
from pool.node.hardware.simulated import StubHost
from tests.running import eventually, survivors


def config_of(name, **keys):
    return Config(models={name: Model(**keys)})


def test_an_operators_flag_replaces_ours():
    own = ["--tool_call_parser=hermes", "--no-enable-per-request-metrics", "--dtype", "bfloat16"]
    args = arguments(config_of("llama-3.1-8b", vllm_args=own), "llama-3.1-8b", Backend.CPU)
    assert args[-4:] == own
    assert not {"--tool-call-parser", "--enable-per-request-metrics", "float32"} & set(args)
    assert "--enable-auto-tool-choice" in args


def test_an_unknown_family_has_no_tools_except_on_the_stub():
    assert "--tool-call-parser" not in arguments(config_of("x"), "x", Backend.GPU)
    assert "--tool-call-parser" in arguments(config_of("x"), "x", Backend.STUB)


def test_no_setting_can_move_an_engine_off_its_gpu():
    (gpu,) = StubHost(1).gpus()
    inherited = {
        "HIP_VISIBLE_DEVICES": "3",
        "HSA_OVERRIDE_GFX_VERSION": "",
        "VLLM_API_KEY": "k",
        "VLLM_ROCM_USE_AITER": "0",
    }
    env = environment(
        inherited, {"ROCR_VISIBLE_DEVICES": "1", "A": "b"}, replace(gpu, tuning={"VLLM_ROCM_USE_AITER": "1"})
    )
    assert [env[f"{layer}_VISIBLE_DEVICES"] for layer in ("ROCR", "HIP", "CUDA")] == [gpu.id, "0", "0"]
    assert (env["A"], env["VLLM_ROCM_USE_AITER"], env["VLLM_NO_USAGE_STATS"]) == ("b", "0", "1")
    assert not {"HSA_OVERRIDE_GFX_VERSION", "VLLM_API_KEY"} & set(env)


def render_for_gemma(messages, **more):
    args = arguments(config_of("gemma-3-27b"), "gemma-3-27b", Backend.GPU)
    template = jinja2.Template(Path(flag_value(args, "--chat-template")).read_text())
    return template.render(messages=messages, bos_token="<bos>", add_generation_prompt=True, **more)


def test_gemmas_template_keeps_its_turns():
    parts = [{"type": "image"}, {"type": "text", "text": "What is it? "}]
    assert render_for_gemma([{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]) == (
        "<bos><start_of_turn>user\nBe brief.\n\n<start_of_image>What is it?<end_of_turn>\n<start_of_turn>model\n"
    )


def test_gemmas_template_carries_tools_calls_and_results():
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "now", "arguments": {"tz": 1}}}]},
        {"role": "tool", "content": "noon"},
    ]
    opening, rest = render_for_gemma(messages, tools=[{"function": {"name": "now"}}]).split("\n\nTime?")
    assert '{"name": "now"}' in opening
    assert rest == (
        '<end_of_turn>\n<start_of_turn>model\n<tool_call>{"name": "now", "arguments": {"tz": 1}}</tool_call>'
        "<end_of_turn>\n<start_of_turn>user\n<tool_response>noon</tool_response><end_of_turn>\n<start_of_turn>model\n"
    )


def test_a_child_that_exits_takes_its_own_children_with_it(tmp_path):
    child = Child.start(["sh", "-c", "sleep 600 & echo $!; exit 3"], tmp_path / "log")
    assert child.exited.result(30) == 3
    eventually(lambda: not survivors([int((tmp_path / "log").read_text())]))


def test_a_killed_parent_takes_its_child_and_grandchild_with_it(tmp_path):
    log = tmp_path / "log"
    script = f"""
import os, pathlib, time
from pool.node.child import Child
log = pathlib.Path({str(log)!r})
Child.start(["sh", "-c", "trap '' TERM; sleep 600 & echo $$ $!; wait"], log)
while not (log.exists() and log.read_text()): time.sleep(0.01)
os.kill(os.getpid(), 9)
"""
    assert Child.start([sys.executable, "-c", script], tmp_path / "parent").exited.result(30) == -9
    pids = list(map(int, log.read_text().split()))
    assert len(pids) == 2
    eventually(lambda: not survivors(pids))


def test_a_gpu_holds_one_engine_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_process, "LOCK_WAIT_S", 0)
    files, log = ReplicaFiles(tmp_path, "GPU-1"), tmp_path / "log"
    files.create(Launch(["sh", "-c", "exec sleep 600"], dict(os.environ), "/", (), (str(tmp_path / "lock"),), str(log)))
    first = EngineProcess(files)
    assert first.is_running() and survivors([files.status().instance.engine_pid])
    assert not EngineProcess(files).is_running()
    assert "holds this GPU" in logs.error_lines(log)[0]
    first.stop()
    monkeypatch.undo()
    second = EngineProcess(files)
    assert second.is_running()
    second.stop()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
def test_a_child_can_print_although_its_log_is_on_a_full_disk():
    assert (
        Child.start([sys.executable, "-c", "print('x' * 10**6)"], Path("/dev/full"), heading="starting").exited.result(
            30
        )
        == 0
    )


@pytest.fixture
def log(tmp_path):
    log = tmp_path / "gpu.log"
    log.write_text("ValueError: of an earlier start\nLoading safetensors checkpoint shards:  10% Completed\n")
    logs.append(log, "starting vllm serve m")
    return log


def test_a_failed_start_is_told_by_its_root_cause(log):
    with log.open("a") as file:
        file.write(
            "(EngineCore pid=7) ERROR 12-25 07:44:02 [core.py:906] Traceback (most recent call last):\n"
            "(EngineCore pid=7) ERROR 12-25 07:44:02 [core.py:906] torch.OutOfMemoryError: HIP out of memory.\n"
            "(EngineCore pid=7) torch.OutOfMemoryError: HIP out of memory.\n"
            "\x1b[0;36m(APIServer pid=6)\x1b[0m RuntimeError: Engine core initialization failed.\nnanobind: leaked\n"
        )
    assert logs.error_lines(log) == [
        "torch.OutOfMemoryError: HIP out of memory.",
        "RuntimeError: Engine core initialization failed.",
    ]


def test_progress_is_read_from_this_start_alone(log):
    assert logs.loading_stage(log) == "loading"
    with log.open("a") as file:
        file.write("\rCapturing CUDA graphs (decode, FULL):  20%|#|\rCapturing CUDA graphs (decode, FULL):  45%|##|")
    assert (logs.loading_stage(log), logs.has_read_weights(log)) == ("capturing cuda graphs: 45%", False)
    logs.write(log, b"Loading weights took 9.10 seconds\n")
    assert logs.has_read_weights(log)
    logs.append(log, "starting vllm again")
    assert not logs.has_read_weights(log)


def test_a_full_log_is_set_aside_under_its_writer(log, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 10)
    with log.open("a") as writer:
        logs.rotate_all(log.parent)
        writer.write("after\n")
    assert logs.tail(log) == ["after"]
    assert "starting vllm" in log.with_name("gpu.log.1").read_text()
