"""The tool call and reasoning parsers of each model family, so that a catalog entry needs only the model's name."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Family:
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    chat_template: Path | None = None


LLAMA_3 = Family("llama3_json")

# The first match wins.
_FAMILIES = {
    r"deepseek-r1": Family(reasoning_parser="deepseek_r1"),
    r"gpt-oss": Family("openai", "openai_gptoss"),
    r"hermes": Family("hermes"),
    r"llama-?3[._][123]": LLAMA_3,
    r"llama-?4\b": Family("llama4_pythonic"),
    # Gemma 3's own template ignores tools. Ours asks for tool calls in the format that the hermes parser reads.
    r"gemma-?3\b": Family("hermes", chat_template=Path(__file__).with_name("gemma3_tools.jinja")),
    r"mistral|ministral|devstral": Family("mistral"),
    r"qwen-?3-coder": Family("qwen3_coder"),
    r"qwen-?3-.*instruct": Family("hermes"),
    r"qwen-?3-": Family("hermes", "qwen3"),
    r"qwen-?2\.5": Family("hermes"),
}


def family_of(*names: str) -> Family | None:
    matches = (family for name in names for pattern, family in _FAMILIES.items() if re.search(pattern, name.lower()))
    return next(matches, None)
