"""Reads from a model's files whether it generates, embeds or reranks."""

import re

from pool.config.schema import Config
from pool.domain.traits import Traits
from pool.errors import PoolError
from pool.sizing.shape import repository_name
from router.protocol import Task

_SPEECH = re.compile(r"Whisper|Wav2Vec|ASR|Asr|For(CTC|RNNT)")
_HAS_NO_HEAD = re.compile(r"(?<!LMHead)(?<!Chat)(?<!ChatGLM)Model$|ForMaskedLM$")
_HAS_OTHER_HEAD = re.compile(r"For(\w+Classification|QuestionAnswering|\w*RewardModel)$")
_QWEN3_TASKS: dict[str, Task] = {"embedding": "embed", "reranker": "rerank"}
_TASK_IN_NAME = re.compile(r"(?<![a-z])(embed(dings?)?|rerank(er)?)(?![a-z])")


def task_of(config: Config, name: str, traits: Traits) -> Task:
    """Returns the task in models.toml, or else the one that the files show. Raises if they show none that is served."""
    model = config.models[name]
    if model.names_task:
        return model.task
    architecture, repository = traits.architecture, repository_name(config.source_of(name))
    # Without modules.json, these two have the same files as the Qwen 3 that chats.
    named = _QWEN3_TASKS.get(found[1]) if (found := re.search("qwen3-(embedding|reranker)", repository)) else None
    if not traits.config:
        return named or model.task
    if _SPEECH.search(architecture):
        raise PoolError(f"it transcribes speech ({architecture}), which the pool does not serve; remove its table")
    if "ForRanking" in architecture or ("ForSequenceClassification" in architecture and _has_one_label(traits)):
        return "rerank"
    if "LogitScore" in traits.modules:
        if is_qwen3_reranker(traits):
            return "rerank"
        raise PoolError(
            "it reranks by the odds of a token, which vLLM must be told; "
            'set task = "rerank", and add the --hf-overrides and --chat-template from its model card to vllm_args'
        )
    if "Pooling" in traits.modules:
        return "embed"
    if _HAS_OTHER_HEAD.search(architecture):
        raise PoolError(
            f"it labels its input ({architecture}), and the pool only generates, embeds and reranks; "
            "remove its table, or set task if it can do one of those"
        )
    if architecture == "Qwen3ForCausalLM" and named:
        return named
    if not traits.template and (_HAS_NO_HEAD.search(architecture) or _TASK_IN_NAME.search(repository)):
        raise PoolError('its files do not show what it is for; set task to "embed", "rerank" or "generate"')
    return "generate"


def is_qwen3_reranker(traits: Traits) -> bool:
    """Returns whether a model whose task is to rerank scores as Qwen3-Reranker does: by answering yes or no."""
    return traits.architecture == "Qwen3ForCausalLM" and (not traits.modules or "<Document>" in traits.template)


def _has_one_label(traits: Traits) -> bool:
    labels = traits.config.get("id2label")
    return len(labels) == 1 if isinstance(labels, dict) else traits.config.get("num_labels") == 1
