"""Finds the settings in models.toml that are valid, but probably not what the operator meant."""

from collections.abc import Callable, Iterator

from pool.config.schema import Config
from pool.config.values import is_path
from pool.config.vllm_flags import adapter_names
from router.protocol import Task

LOWEST_LIKELY_PRICE = 0.001  # USD per million tokens. A lower figure was probably meant for one token.
_LOST_WITHOUT = {
    "cache_salt": "all API keys share its prefix cache, and one key could tell by timing what another has sent",
    "stream_options": "its streams are billed by estimate unless the engine reports their usage unasked",
}


def warnings_of(config: Config, task_of: Callable[[str], Task] | None = None) -> Iterator[str]:
    """Yields the warnings. `task_of` gives the task that a model's files show, where its table names none."""
    for name, model in config.models.items():
        for field in (field for field in model.omit_fields if field in _LOST_WITHOUT):
            yield f"Warning: {name} leaves out {field}, so {_LOST_WITHOUT[field]}."
        needed = {"input", "output"} if (task_of(name) if task_of else model.task) == "generate" else {"input"}
        for side in sorted(needed - model.price.model_fields_set) if model.price else ():
            yield f"Warning: the price of {name} leaves out {side}, so that is free. Add it; 0 is a price too."
        prices = model.price.model_dump(exclude={"flex_discount"}).values() if model.price else ()
        if any(0 < (usd or 0) < LOWEST_LIKELY_PRICE for usd in prices):
            yield f"Warning: {name} is almost free. Prices are per million tokens, in USD, and not per token."
        if model.base and config.models[model.base].price and not model.price:
            yield f"Warning: {name} is free, because an adapter does not get its base's price. Add a price."
        if model.revision and is_path(config.source_of(name)):
            yield f"Warning: the source of {name} is a folder, so its revision pins nothing. Remove revision."
        for adapter in (each for each in adapter_names(model.vllm_args) if each != name):
            yield f'Warning: no caller can reach {adapter} in --lora-modules. Give it a table with base = "{name}".'
