"""What `pool advise` reports. These fields are its JSON, and programs rely on them."""

from msgspec import Struct


class ModelUtilization(Struct):
    name: str
    cards: int  # The number of ready GPUs.
    busy: float
    refused: float  # The share of the requested work that was refused.
    load_s: float | None
    late: float = 0  # The share of standard requests that missed the TTFT target.
    gpus_per_replica: int = 1
    gpu_share: float = 1.0
    adapters: int = 0  # Their traffic counts as the base model's.


class Gain(Struct):
    model: str
    tokens_per_s: float
    usd_per_day: float | None  # The recipient's gain less the donor's loss.
    gpu: str | None
    from_model: str | None
    lost_tokens_per_s: float
    gpus: int = 1  # The GPUs that the recipient would get, or that must be added. It is 0 if `gpu` has room.
    replicas: int = 1
    donors: list[str] = []  # Every model that would give up a replica. `from_model` is the one on `gpu`.


class Advice(Struct):
    window_s: int
    rebalance: bool
    models: list[ModelUtilization]
    move: Gain | None
    next_card: Gain | None
