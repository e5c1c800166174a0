"""Tells from a model's files whether vLLM must run the model's own code, which only the operator may allow."""

from collections.abc import Sequence
from pathlib import Path

from pool.config.vllm_flags import mentions
from pool.domain.traits import Traits
from pool.errors import PoolError

MODEL_TYPES = Path(__file__).with_name("model_types.txt")
BUILT_IN = {name for line in MODEL_TYPES.read_text().splitlines() if line[:1] != "#" for name in line.split()}
# With one of these flags the operator has decided, or vLLM may read other files than those that the pool read.
_DECIDED_BY = ("--trust-remote-code", "--hf-config-path", "--hf-overrides", "--config-format", "--tokenizer")


def require_consent(traits: Traits, args: Sequence[str]) -> None:
    """Raises if the model cannot start without --trust-remote-code, and `args` do not mention that flag."""
    # Many repositories still carry code for an architecture that vLLM has since built in.
    classes = traits.config.get("auto_map")
    has_custom_config = isinstance(classes, dict) and "AutoConfig" in classes
    is_unknown = has_custom_config and str(traits.config.get("model_type")) not in BUILT_IN
    if (is_unknown or traits.has_custom_tokenizer) and not any(mentions(args, flag) for flag in _DECIDED_BY):
        raise PoolError(
            f"its {'architecture' if is_unknown else 'tokenizer'} needs the Python code in its repository, which would "
            'run with the rights of the pool; if you trust that code, add "--trust-remote-code" to vllm_args and pin '
            'it with revision, or if your vLLM has the model built in, add "--no-trust-remote-code"'
        )
