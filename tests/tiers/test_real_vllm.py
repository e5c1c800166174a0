"""The generated flag on real vLLM, when POOL_VLLM names a CPU build.

That build refuses the one part that copies between a GPU and the memory tier. A plugin stands in for it and copies
nothing, so the answers mean nothing. The tiers, their files and their bookkeeping are vLLM's own.
"""

import os
import shlex
import signal

import httpx
import pytest

from pool.config.schema import Config, Model
from pool.domain.backend import Backend
from pool.domain.kv_tiers import KvTiers
from pool.engines.vllm import command
from pool.node import kv_files
from pool.node.child import Child
from pool.node.kv_cleaner import KvCleaner
from pool.node.kv_files import KvFiles
from tests.running import eventually
from tests.tiers.conftest import GPU, replica

VLLM = os.environ.get("POOL_VLLM")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLUGIN = """
def install():
    from vllm.v1.kv_offload.base import TransferResult
    from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

    class Idle:
        done = []
        def submit_store(self, job, *places):
            self.done.append(TransferResult(job, True))
            return True
        submit_load = submit_store
        def get_finished(self):
            done, self.done = self.done, []
            return done
        def wait(self, jobs): pass
        def shutdown(self): pass

    TieringOffloadingSpec.get_worker = lambda self, caches: Idle()
"""


@pytest.mark.skipif(not VLLM, reason="POOL_VLLM is not set")
@pytest.mark.timeout(400)
async def test_vllm_fills_its_tiers_and_outlives_their_trimming(state, tmp_path):
    (tmp_path / "no_copy.py").write_text(PLUGIN)
    (info := tmp_path / "no_copy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: no_copy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nno_copy = no_copy:install\n")
    own, tiers, log = KvFiles(state), KvTiers(30 * 10**6, 10**9, tmp_path / "kv"), tmp_path / "log"
    name, socket = own.new_name(), str(tmp_path / "s")
    cleaner = KvCleaner(own, lambda: [replica(name, tiers)])
    await cleaner.trim_disks()
    # A GPU cache, and a memory tier, that hold one prompt of two chunks.
    small = ["--block-size", "32", "--num-gpu-blocks-override", "40", "--max-model-len", "1100"]
    config = Config(models={"m": Model(source=MODEL, vllm_args=[*small, "--dtype", "bfloat16"])})
    args = [*command.arguments(config, "m", Backend.CPU), *tiers.arguments(name), "--uds", socket]
    env = command.environment(os.environ, {"PYTHONPATH": str(tmp_path)}, GPU)
    log.touch()
    engine = Child.start([*shlex.split(VLLM), "serve", MODEL, *args], log, env)

    def cached_tokens(token):
        body = {"prompt": [token] * 1030, "max_tokens": 2}
        with httpx.Client(transport=httpx.HTTPTransport(uds=socket), timeout=120) as client:
            usage = client.post("http://engine/v1/completions", json=body).raise_for_status().json()["usage"]
        return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    def stored():
        return len(list(kv_files.chunks(tiers.disk_path / name)))

    try:
        eventually(lambda: engine.exited.done() or "startup complete" in log.read_text(), 240)
        assert list(own.in_memory()) == [name], log.read_text()[-4000:]
        await cleaner.free_memory()
        assert not own.in_memory()
        assert (cached_tokens(100), cached_tokens(200)) == (0, 0)
        eventually(lambda: stored() == 4, 20)
        assert cached_tokens(100) == 1024  # from the disk
        kv_files.trim(tiers.disk_path / name, 0)
        assert stored() == 0 and cached_tokens(200) < 512
    finally:
        engine.signal(signal.SIGKILL)
        engine.exited.result()
        await KvCleaner(own, list).trim_disks()
    assert not any(tiers.disk_path.iterdir())
