"""The output tokens a second that LIQID has measured on MI350Ps and published, by the number of GPUs."""

from typing import NamedTuple

from pool.sizing.shape import Shape


class Published(NamedTuple):
    what: str
    billions: tuple[float, float]  # The range of parameters of the dense models that it applies to.
    bytes_per_parameter: tuple[float, float]
    tokens_per_s: dict[int, int]

    def applies_to(self, shape: Shape) -> bool:
        (fewest, most), (least, greatest) = self.billions, self.bytes_per_parameter
        has_size = fewest <= shape.parameters / 1e9 <= most and shape.active_share == 1
        return has_size and least <= shape.weight_bytes / shape.parameters <= greatest

    def nearest_to(self, gpus: int) -> tuple[int, int]:
        return min(self.tokens_per_s.items(), key=lambda figure: abs(figure[0] - gpus))


SMALL = Published(
    "a 7B FP4 model at concurrency 128",
    (6, 8.5),
    (0.4, 0.85),
    {1: 4653, 2: 9193, 4: 18526, 8: 37216, 10: 44383, 20: 89000},
)
LARGE = Published("a 72B FP8 model within its SLA", (68, 75), (0.9, 1.2), {2: 254, 4: 552, 8: 1256})


def published_for(shape: Shape, gpu_type: str) -> Published | None:
    return next((each for each in (SMALL, LARGE) if gpu_type == "MI350P" and each.applies_to(shape)), None)
