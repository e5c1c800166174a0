"""A replica's speed, from the costs that a real pool measured or else from the stub's timing model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pool.domain.backend import Backend
from pool.engines.stub.timing import GpuSpec, Timing, Work
from pool.errors import UsageError
from pool.planning.hosts import detected_type
from pool.planning.subject import Subject
from pool.sizing.fit import Fit
from pool.sizing.gpu_types import GPU_TYPES, GpuType
from pool.store.costs import Learned, UnitCosts


@dataclass(frozen=True)
class LearnedTiming(Timing):
    costs: UnitCosts = field(kw_only=True)

    def step_s(self, work: Work) -> float:
        costs = self.costs
        return (
            costs.step_s * (not work.prompts)  # a prompt's cost includes the step in which it ends
            + costs.stream_step_s * work.streams
            + costs.context_token_s * work.context_tokens
            + costs.prompt_s * work.prompts
            + costs.prompt_token_s * (work.tokens - work.streams)
            + costs.attended_pair_s * work.attended_pairs
        )


@dataclass(frozen=True)
class SharedTiming(Timing):
    """An engine that takes turns on its GPU with others that are always busy."""

    alone: Timing = field(kw_only=True)
    engines: int = field(kw_only=True)

    def step_s(self, work: Work) -> float:
        return self.engines * self.alone.step_s(work)


def card_of(learned: Learned) -> GpuType:
    return detected_type(learned.setup.card, learned.setup.memory_bytes)


def measurements(subject: Subject, learned: Sequence[Learned]) -> dict[str, Learned]:
    """Returns the newest measurement for each GPU type, from real engines with the same model files and flags."""
    wanted = subject.source, subject.entry.engine_args
    return {
        card_of(each).name: each
        for each in learned
        if each.setup.backend in (Backend.GPU, Backend.CPU) and (each.setup.source, each.setup.vllm_args) == wanted
    }


def timing_of(name: str, fit: Fit, card: GpuType, measured: Learned | None) -> Timing:
    if measured:
        return LearnedTiming(fit.part, costs=measured.costs)
    if card.bytes_per_s and card.fp8_flops:
        return Timing(fit.part, GpuSpec(card.memory_bytes, card.bytes_per_s, card.fp8_flops), fit.gpus)
    raise UsageError(
        f"The speed of one {card.name} is not known. Serve {name} on it once with `pool up`, which measures it, "
        f"or set card to one of {', '.join(key for key, each in GPU_TYPES.items() if each.bytes_per_s)}."
    )
