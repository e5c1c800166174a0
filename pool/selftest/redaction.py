"""Keeps secrets and customers' names out of a report.

The configuration is copied by an allowlist. Every value that was left out of it, every value from the environment and
every key's name is then also removed from all other text, together with whatever looks like a credential.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from pool.config.schema import Config, Model

HIDDEN = "***"
SHORTEST_SECRET = 6  # A shorter value is removed only if its name marks it as a secret.

_SECRET_NAME = r"token(?![si])|secret|passw|pwd$|credential|auth|header|cookie|(?<![a-z])key|apikey|salt"
_IS_SECRET = re.compile(_SECRET_NAME, re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,9}(\.\d{1,4})?[kmg]?|true|false|auto", re.IGNORECASE)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]{0,60}")
_TAKES_A_CHOICE = re.compile(r"(dtype|parser|backend|format|mode|runner|quantization|policy|impl)$")
_WORD = re.compile(rf"[\w.+~%-]{{{SHORTEST_SECRET},}}")
_HARMLESS_VARIABLE = re.compile(
    r"(LD_LIBRARY_|PYTHON|ROCM_)?PATH|(OLD)?PWD|HOME|USER|LOGNAME|SHELL|TERM|LANG|LC_\w+|TMPDIR|VIRTUAL_ENV|_|\w+_VISIBLE_DEVICES"
)
# The report's own text uses these words, so hiding a key that has such a name would only garble that text.
_TELLS_NOTHING = re.compile(
    r"\d+|[a-z]|gpu|cpu|pool|router|host|model|engine|replica|vllm|ray|stub|test|check|key|cache|tools?|load|chat|error"
    r"|warning|passed|failed|ready|free|default|none|it|is|the|and",
    re.IGNORECASE,
)
_CREDENTIAL = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|xox.-|AKIA|eyJ)[\w.-]{8,}"
    r"|(?<=://)[^/\s@]{1,300}(?=@)"  # a login in an address
    r"|(?<=\w\?)[\w-]{1,60}=\S+"  # the query of an address
    r"|(?:(?<=Bearer )|(?<=Basic ))\S+"
)
_NAMED_SECRET = re.compile(
    r"""((?:token|secret|password|passwd|credentials?|key)["']?\s{0,3}[=:]\s{0,3})("[^"]*"|'[^']*'|[^\s,]+)""",
    re.IGNORECASE,
)
_PLAIN_POOL_KEYS = {
    *("drain_s", "hang_timeout_s", "router_workers", "parallel_loads", "strict_fabric", "skip_checks"),
    *("probe_timeout_s", "rebalance", "idle_s", "keep_alive_after_s"),
}
_PLAIN_MODEL_KEYS = {
    *("source", "revision", "task", "base", "context_length", "min_gpus", "max_gpus", "gpus_per_replica", "gpu_share"),
    *("kv_tiers", "check_answers", "omit_fields", "sla"),
}


class Redactor:
    def __init__(self, config: Config, environments: Iterable[Mapping[str, str]], customers: Iterable[str]) -> None:
        self._config = config
        self._secrets = {*_left_out_of(config), *(it for each in environments for it in _of_variables(each, config))}
        # An adapter is usually one customer's, and is named after them.
        adapters = [name for name, model in config.models.items() if model.base]
        publishers = {"", *(_owner_in(config.source_of(name)) for name in config.managed)}
        self._names = {name.lower(): "a-customer" for name in customers if not _TELLS_NOTHING.fullmatch(name)}
        for number, name in enumerate(adapters, 1):
            source = config.source_of(name)  # A message may give a folder's whole path, which ends in the same name.
            spellings = name, source, PurePath(source).name or name, *config.models[name].aliases
            self._names |= {owner: "a-customer" for it in spellings if (owner := _owner_in(it)) not in publishers}
            self._names |= dict.fromkeys(map(str.lower, spellings), f"adapter-{number}")

    def config(self) -> dict[str, Any]:
        config = self._config
        return {
            "pool": config.pool.model_dump(include=_PLAIN_POOL_KEYS),
            "sla": config.sla.model_dump(),
            "has_bmc": config.bmc is not None,
            "has_fabric": config.fabric is not None,
            "models": [{"name": name, **_model(model)} for name, model in config.models.items()],
        }

    def scrubbed(self, document: Any) -> Any:
        """Returns a JSON document with the secrets and the names removed from each of its texts."""
        whole = "\n".join(_texts_in(document))
        lower = whole.lower()
        secrets = _any_of(it for it in self._secrets if it in whole)
        names = re.compile(
            rf"(?<![^\W_])(?:{_any_of(it for it in self._names if it in lower).pattern})(?![^\W_])", re.IGNORECASE
        )

        def scrub(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: scrub(each) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return list(map(scrub, value))
            if not isinstance(value, str):
                return value
            text = _NAMED_SECRET.sub(rf"\1{HIDDEN}", _CREDENTIAL.sub(HIDDEN, secrets.sub(HIDDEN, value)))
            return names.sub(lambda found: self._names.get(found[0].lower(), HIDDEN), text)

        return scrub(document)


def plain_arguments(args: Sequence[str]) -> list[str]:
    """Returns a command line with its flags, but with only those values that are numbers or choices."""
    plain, flag = [], ""
    for arg in args:
        name, equals, value = arg.partition("=")
        if _FLAG.fullmatch(name):
            flag = name
            plain.append(name + equals + _plain_value(flag, value) * bool(equals))
        else:
            plain.append(_plain_value(flag, arg))
    return plain


def _owner_in(name: str) -> str:
    """Returns the first part of a name such as "acme/support", or "" if the name has no such form."""
    found = re.fullmatch(r"(\w[\w.-]*)/[^/]+", name.lower())
    return found[1] if found else ""


def _plain_value(name: str, value: str) -> str:
    is_choice = _TAKES_A_CHOICE.search(name.lower()) and re.fullmatch(r"[\w-]{1,40}", value)
    return value if (is_choice or _NUMBER.fullmatch(value)) and not _IS_SECRET.search(name) else HIDDEN


def _model(model: Model) -> dict[str, Any]:
    return model.model_dump(include=_PLAIN_MODEL_KEYS, exclude_unset=True) | {
        "urls": len(model.urls),
        "vllm_args": plain_arguments(model.vllm_args),
        "env": [f"{name}={_plain_value(name, value)}" for name, value in model.env.items()],
    }


def _left_out_of(config: Config) -> Iterator[str]:
    """Yields the values that a report hides, whole, by line and by word, since a log may quote them in another form."""
    values = [*config.pool.cors_origins, *config.pool.media_domains, *config.pool.vllm.split()[1:]]
    values += [config.bmc.url] if config.bmc else []
    values += [config.fabric.address, config.fabric.machine] if config.fabric else []
    for model in config.models.values():
        args = zip(model.vllm_args, plain_arguments(model.vllm_args), strict=True)
        values += (arg.removeprefix(plain.removesuffix(HIDDEN)) for arg, plain in args if arg != plain)
        values += (value for name, value in model.env.items() if _plain_value(name, value) == HIDDEN)
        values += (*model.urls, *(model.vllm or "").split()[1:])
    for value in values:
        yield from (it for it in (value, *value.splitlines(), *_WORD.findall(value)) if len(it) >= SHORTEST_SECRET)


def _of_variables(environ: Mapping[str, str], config: Config) -> Iterator[str]:
    for name, value in environ.items():
        if name in config.secret_variables or (_IS_SECRET.search(name) and not _HARMLESS_VARIABLE.fullmatch(name)):
            yield from (it for it in (value.strip(), value.strip().partition(":")[2]) if len(it) > 2)
            yield from _WORD.findall(value)
        elif len(value) >= SHORTEST_SECRET and not (_HARMLESS_VARIABLE.fullmatch(name) or value.startswith("/")):
            yield from [value] * (not _NUMBER.fullmatch(value))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)
