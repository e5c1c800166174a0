"""One installation of vLLM, as it describes itself in `vllm --version` and `vllm serve --help=all`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from pool.config.vllm_flags import flag_value, mentions
from pool.domain.vllm_versions import OLDEST, Release, name_of, release_of
from pool.errors import PoolError, did_you_mean

QUESTIONS = (("--version",), ("serve", "--help=all"))

# The pool's flags that only some versions have. This table stands in for a help text that could not be read.
_SINCE: dict[str, Release] = {"--enable-per-request-metrics": (0, 25), "--enable-prompt-token-ids": (0, 36)}
_ASSUMED: Release = (0, 32)  # A vLLM that says nothing at all is started as this version would be.
_VERSION = re.compile(r"^(?:vllm )?v?(\d+\.\d+[\w.+-]{0,70})\s*$", re.MULTILINE | re.IGNORECASE)
_OPTION_LINE = re.compile(r"^  (-.*?)(?:  |$)", re.MULTILINE)
_FLAG = re.compile(r"(?:^|, )(--[\w-]+)")
_TOOL_PARSERS = re.compile(r"^  --tool-call-parser \{(.*?)\}", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Build:
    """An empty field is unknown. A command that wraps vLLM may be unable to answer, and yet serve."""

    version: str = ""
    flags: frozenset[str] = frozenset()
    tool_parsers: frozenset[str] = frozenset()
    failure: str = field(default="", compare=False)  # Says why a question went unanswered.

    @classmethod
    def parse(cls, version_text: str, help_text: str) -> Self:
        help_text = _COLOUR.sub("", help_text)
        flags = frozenset(flag for line in _OPTION_LINE.findall(help_text) for flag in _FLAG.findall(line))
        parsers = frozenset(name for names in _TOOL_PARSERS.findall(help_text) for name in names.split(","))
        version = next(reversed(_VERSION.findall(version_text)), "")
        return cls(version, flags if "--served-model-name" in flags else frozenset(), parsers)

    @property
    def name(self) -> str:
        return f"vLLM {self.version}" if self.version else "this vLLM"

    def is_at_least(self, release: Release) -> bool:
        return (release_of(self.version) or _ASSUMED) >= release

    def has(self, flag: str) -> bool:
        """Returns whether it takes a flag that not every supported version takes."""
        return flag in self.flags if self.flags else self.is_at_least(_SINCE[flag])

    def has_tool_parser(self, name: str) -> bool:
        return name in self.tool_parsers or not self.tool_parsers

    def require_support(self, args: Sequence[str]) -> None:
        """Raises if the version is too old for the pool, or would refuse one of the operator's flags."""
        if not self.is_at_least(OLDEST):
            raise PoolError(f"{self.name} is too old; install vLLM {name_of(OLDEST)} or later")
        for flag in (re.split("[=.]", arg)[0].replace("_", "-") for arg in args if re.match("--[A-Za-z]", arg)):
            if self.flags and not any(known.startswith(flag) for known in self.flags):
                close = did_you_mean(flag, self.flags).lower().rstrip("?")
                raise PoolError(
                    f"{self.name} has no flag {flag:.100}{f' ({close[1:]}?)' * bool(close)}; correct vllm_args"
                )
        parser = flag_value(args, "--tool-call-parser")
        if parser and not (self.has_tool_parser(parser) or mentions(args, "--tool-parser-plugin")):
            choices = ", ".join(sorted(self.tool_parsers))
            raise PoolError(f"{self.name} has no tool parser {parser:.100}; in vllm_args, name one of {choices}")


UNASKED = Build()
