"""Reads the variables, such as ROCR_VISIBLE_DEVICES, with which an operator gives the pool only some of the GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pool.domain.gpu import Gpu


@dataclass(frozen=True)
class Selection:
    """The GPUs that the variables name. An index is looked up only once, because indices shift when a GPU leaves."""

    settings: str  # The variables with their values, for messages.
    ids: tuple[str, ...]  # In lower case. An id may be cut short, or may belong to a GPU that is not attached yet.

    @classmethod
    def read(cls, variables: Mapping[str, str], gpus: Sequence[Gpu]) -> "Selection | None":
        """Each variable chooses among the GPUs that the one before it left. `gpus` is in the runtime's own order."""
        ids = [gpu.id.lower() for gpu in gpus]
        for position, value in enumerate(variables.values()):
            by_index = {str(index): gpu_id for index, gpu_id in enumerate(ids)}
            named = [by_index.get(word, word) for word in value.lower().replace(",", " ").split()]
            ids = [it for it in named if it.startswith("gpu-") and (not position or it in ids)]
        settings = " and ".join(f"{name}={value:.200}" for name, value in variables.items())
        return cls(settings, tuple(ids)) if variables else None

    def includes(self, gpu: Gpu) -> bool:
        return gpu.id.lower().startswith(self.ids)

    def describe(self, gpus: Sequence[Gpu]) -> str:
        if taken := [gpu.id for gpu in gpus if self.includes(gpu)]:
            count = f"{len(taken)} of the host's {len(gpus)} GPUs"
            return f"Because of {self.settings}, the pool takes {count}: {', '.join(taken)}."
        return (
            f"Because of {self.settings}, the pool takes none of the host's GPUs. Unset that, or name GPUs by index "
            f"or by id, such as {gpus[0].id}."
        )
