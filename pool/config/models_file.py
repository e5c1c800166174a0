"""Finds, reads and checks models.toml."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pool.config import toml_file, vllm_yaml
from pool.config.locations import Locations
from pool.config.schema import BmcTable, Config, FabricTable, KvTiersTable, Model, Overrides, PoolTable, Price, SlaTable
from pool.config.toml_file import fix_for, key, mistakes, show
from pool.config.vllm_flags import adapter_names, flag_value
from pool.errors import UsageError, did_you_mean
from router.protocol import Task

_PACKAGE = Path(__file__).parent.parent
# A wheel contains a copy of the default catalog. In a checkout, the catalog is at the repository root.
SHIPPED = _PACKAGE / "shipped.toml" if (_PACKAGE / "shipped.toml").exists() else _PACKAGE.parent / "models.toml"

_TABLES: dict[str | int, type[BaseModel]] = {
    "pool": PoolTable,
    "sla": SlaTable,
    "price": Price,
    "bmc": BmcTable,
    "fabric": FabricTable,
    "kv_tiers": KvTiersTable,
}
# What other tools call a key of a model's table.
_SYNONYMS = dict.fromkeys(("gpus", "num_gpus", "tp", "tensor_parallel", "tensor_parallel_size"), "gpus_per_replica")
_FABRIC_SYNONYMS = {"url": "address", "password_env": "credentials_env", "api_key_env": "credentials_env"}
_TABLE_HINT = 'A model\'s table looks like [models."org/name-1.5"], with the name in quotes.'


def locate(locations: Locations) -> Path:
    local = Path("models.toml").absolute()
    return locations.config or (local if local.exists() or local.is_symlink() else SHIPPED)


def load(path: Path, flags: dict[str, Any] | None = None) -> Config:
    return check(read(path), path, flags)


def read(path: Path) -> dict[str, Any]:
    """Returns the file's tables, unchecked. They include the flags of each YAML file that vllm_args names."""
    document = toml_file.read(path, "--config or POOL_CONFIG", _TABLE_HINT)
    for name, table in models.items() if isinstance(models := document.get("models"), dict) else ():
        if isinstance(table, dict) and isinstance(args := table.get("vllm_args"), list):
            table["vllm_args"] = vllm_yaml.expanded(args, path.parent, key(("models", name, "vllm_args")))
    return document


def check(document: dict[str, Any], path: Path, flags: dict[str, Any] | None = None) -> Config:
    try:
        config = Config.model_validate(document)
    except ValidationError as error:
        raise mistakes(path, [_explain(each) for each in error.errors()]) from None
    if found := list(_mistakes_between_models(config)):
        raise mistakes(path, found)
    return config.model_copy(update={"pool": config.pool.model_copy(update=_overrides(flags or {}))})


def _overrides(flags: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Overrides(**given).model_dump(exclude_unset=True)
    except ValidationError as error:
        mistake = error.errors()[0]
        name = str(mistake["loc"][0])
        setting = f"--{name.replace('_', '-')}" if name in given else f"POOL_{name.upper()}"
        raise UsageError(f"{setting} = {show(mistake['input'])}: {fix_for(mistake)}.") from None


def _explain(mistake: ErrorDetails) -> str:
    mistake["input"] = _masked(mistake["loc"][-1], mistake["input"])
    if mistake["type"] == "model_type" and (kind := _TABLES.get(mistake["loc"][-1])):
        return f"{toml_file.explain(mistake)} Its keys are {', '.join(kind.model_fields)}."
    if mistake["type"] != "extra_forbidden":
        return toml_file.explain(mistake)
    *table, name = mistake["loc"]
    if len(table) == 2 and table[0] == "models":
        hint = f' A name with a dot needs quotes: [models."{table[1]}.{name}"].'
        meant = _SYNONYMS.get(str(name).lower().replace("-", "_"))
        return toml_file.unknown_key(mistake, Model, hint if isinstance(mistake["input"], dict) else "", meant)
    meant = _FABRIC_SYNONYMS.get(str(name).lower()) if table == ["fabric"] else None
    return toml_file.unknown_key(mistake, _TABLES[table[-1]] if table else Config, meant=meant)


def _masked(name: str | int, value: Any) -> Any:
    """Hides values that look like passwords, so that a password put in the file by mistake is not logged."""
    if isinstance(value, dict):
        return {key: _masked(key, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked(name, each) for each in value]
    return "***" if toml_file.PASSWORD.search(f"{name} = {value}") else value


def _mistakes_between_models(config: Config) -> Iterator[str]:
    if not config.models:
        yield 'It names no model. Add a table such as [models."openai/gpt-oss-120b"].'
    owners = {name: name for name in config.models}
    for name, model in config.models.items():
        for alias in model.aliases:
            if owners.setdefault(alias, name) != name:
                aliases = key(("models", name, "aliases"))
                yield f"{aliases} holds {show(alias)}, which already names {show(owners[alias])}. Use another alias."
        for adapter in adapter_names(model.vllm_args):
            if adapter not in config.models and any(fnmatchcase(adapter, alias) for alias in model.aliases):
                yield (
                    f"{key(('models', name, 'aliases'))} covers {show(adapter)}, an adapter in --lora-modules, so the "
                    "base's weights would answer for the adapter. Remove the alias and the flag, and give the adapter "
                    f"a table of its own: [{key(('models', adapter))}] with base = {show(name)}."
                )
    yield from _base_mistakes(config)
    yield from fallback_mistakes(config, {name: it.task for name, it in config.models.items() if it.names_task})


def _base_mistakes(config: Config) -> Iterator[str]:
    bases = config.managed
    for name, base in ((name, model.base) for name, model in config.models.items() if model.base):
        where = f"{key(('models', name, 'base'))} = {show(base)}"
        if base not in bases:
            hint = (
                did_you_mean(config.owners.get(base, base), bases) or f" The choices are: {', '.join(bases) or 'none'}."
            )
            yield f"{where}: name a model that runs on the pool's own GPUs, and is not an adapter itself.{hint}"
        elif flag_value(bases[base].vllm_args, "--no-enable-lora") is not None:
            yield f"{where}: that model has --no-enable-lora in its vllm_args. Remove the flag."


def fallback_mistakes(config: Config, tasks: Mapping[str, Task]) -> Iterator[str]:
    """`tasks` holds the models whose task is known so far."""
    owners = config.owners
    for name, model in config.models.items():
        others = {each: tasks.get(owner) for each, owner in owners.items() if owner != name} if model.fallbacks else {}
        choices = [each for each, task in others.items() if name not in tasks or task in (tasks[name], None)]
        for fallback in model.fallbacks:
            if fallback not in choices:
                yield (
                    f"{key(('models', name, 'fallbacks'))} holds {show(fallback)}, which is not another model of "
                    f"the same task. The valid choices are: {', '.join(choices) or 'none'}."
                )
