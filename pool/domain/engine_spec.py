"""All that decides how a model's engines are started. An engine is replaced when its model's recipe changes."""

import os
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pool.config.vllm_flags import flag_value
from pool.domain.gpu import Gpu
from pool.domain.kv_tiers import KvTiers
from pool.domain.weights import Weights
from pool.engines.vllm import command
from pool.engines.vllm.compile_caches import with_lasting_caches
from pool.node.engine_process import Launch
from pool.node.kv_files import KvFiles
from pool.sizing.engine_memory import fit_of
from pool.store.folder import StateFolder
from router.protocol import KvTier, Task


@dataclass(frozen=True)
class EngineSpec:
    model: str
    task: Task
    source: str
    vllm: str  # as set. The stub ignores it, but rolls when it changes
    program: list[str]
    arguments: list[str]
    env: Mapping[str, str]
    context_length: int | None
    weights: Weights = field(compare=False)  # they are the same before and after their download
    tiers: KvTiers | None = None

    def flag(self, name: str) -> str | None:
        return flag_value(self.arguments, name)

    def tiers_in_tokens(self) -> tuple[KvTier, ...]:
        if not self.tiers:
            return ()
        return self.tiers.in_tokens(fit_of(self.weights.shape, 0, self.arguments).shape)

    def fit_error(self, gpu: Gpu) -> str | None:
        """Why it cannot run on a card, if that is known."""
        if gpu.memory_bytes is None:
            return None
        return fit_of(self.weights.shape, gpu.memory_bytes, self.arguments).problem

    def launch(self, gpu: Gpu, weights_path: str, state: StateFolder, withheld: Container[str] = ()) -> Launch:
        # As if its environment were activated: vLLM builds kernels with tools that are installed beside it.
        path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(self.program[0])])
        inherited = {key: value for key, value in os.environ.items() if key not in withheld} | {"PATH": path}
        name = KvFiles(state).new_name() if self.tiers else ""
        offloading = self.tiers.arguments(name) if self.tiers else []
        return Launch(
            command=[*self.program, "serve", weights_path, *self.arguments, *offloading],
            env=with_lasting_caches(command.environment(inherited, self.env, gpu)),
            cwd=str(Path.cwd()),
            cpus=gpu.cpus,
            lock=str(gpu.device or state.lock(gpu.id)),
            log=str(state.log(gpu.id)),
            tiers_name=name,
        )
