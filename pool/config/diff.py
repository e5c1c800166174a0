"""Describes the differences between two versions of the catalog, one line for each changed key."""

import json
from collections.abc import Iterator
from typing import Any

from pool.config.schema import Config, ServiceTable

AT_NEXT_START = ("host", "port", "ops_host", "ops_port", "allow_anonymous")  # these need new sockets


def differences(old: Config, new: Config) -> Iterator[str]:
    yield from _of_tables("pool", old.pool.model_dump(), new.pool.model_dump())
    yield from _of_tables("sla", old.sla.model_dump(), new.sla.model_dump())
    yield from _of_service("bmc", "url", old.bmc, new.bmc)
    yield from _of_service("fabric", "address", old.fabric, new.fabric)
    yield from (f"- model {name}" for name in old.models if name not in new.models)
    for name in new.models:
        if name in old.models:
            yield from _of_tables(name, _settings(old, name), _settings(new, name))
        else:
            yield f"+ model {name}"


def _of_service(table: str, address_key: str, old: ServiceTable | None, new: ServiceTable | None) -> Iterator[str]:
    if old and new:
        yield from _of_tables(table, old.model_dump(), new.model_dump())
    elif old or new:
        yield f"{'+' if new else '-'} {table} {getattr(old or new, address_key)}"


def _settings(config: Config, name: str) -> dict[str, Any]:
    model = config.models[name]
    return model.model_dump() | {"sla": model.sla.model_dump(exclude_unset=True)}


def _of_tables(table: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in (key for key in new if old[key] != new[key]):
        if key == "env":  # the values may be secrets, so only names are shown
            changed = sorted(name for name in old[key] | new[key] if old[key].get(name) != new[key].get(name))
            yield f"~ {table}: env changes {', '.join(changed)}"
        else:
            later = " (at the next `pool up`)" if table == "pool" and key in AT_NEXT_START else ""
            yield f"~ {table}: {key} {_show(old[key])} -> {_show(new[key])}{later}"


def _show(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
