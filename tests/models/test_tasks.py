"""A model's task comes from its files, unless models.toml names it."""

import json
from pathlib import Path

import jinja2
import pytest

from pool.config import models_file
from pool.control.resolver import CannotPlaceError
from pool.domain.backend import Backend
from pool.errors import UsageError
from pool.planning.subject import Finder
from pool.sizing.gpu_types import GPU_TYPES
from tests.models.folders import TEMPLATES, catalog, spec_of, write

QWEN3, CHAT = "Qwen3ForCausalLM", TEMPLATES["json_thinks"]
EMBEDDER = {"architecture": QWEN3, "template": CHAT, "modules": ["Transformer", "Pooling"]}
RERANKER = {"architecture": QWEN3, "template": TEMPLATES["reranker"], "modules": ["Transformer", "LogitScore"]}
CHATTER = {"architecture": QWEN3, "template": CHAT}


@pytest.mark.parametrize(
    ("name", "model", "task"),
    [
        ("m", EMBEDDER, "embed"),
        ("m", {"architecture": "BertModel", "modules": ["Pooling"]}, "embed"),
        ("m", {"architecture": "BertForSequenceClassification", "config": {"id2label": {"0": "x"}}}, "rerank"),
        ("m", RERANKER, "rerank"),
        ("Qwen3-Embedding-0.6B", CHATTER, "embed"),
        ("Qwen3-Reranker-0.6B", CHATTER, "rerank"),
        ("listwise-reranker", CHATTER, "generate"),
        ("m", {"architecture": "GPT2LMHeadModel"}, "generate"),
    ],
)
def test_the_task_is_read_from_the_files(tmp_path, name, model, task):
    spec = spec_of(write(tmp_path / name, **model))
    assert (spec.task, spec.flag("--runner")) == (task, None if task == "generate" else "pooling")


@pytest.mark.parametrize(
    ("name", "model", "said"),
    [
        ("m", {"architecture": "WhisperForConditionalGeneration"}, "transcribes speech.*does not serve"),
        ("m", {"architecture": "BertForSequenceClassification"}, "labels its input"),
        ("m", {"architecture": "BertModel"}, 'set task to "embed"'),
        ("a-reranker", {"architecture": "GemmaForCausalLM"}, 'set task to "embed", "rerank"'),
        ("m", RERANKER | {"architecture": "Qwen2ForCausalLM"}, "add the --hf-overrides"),
    ],
)
def test_any_other_model_is_told_what_to_set_and_a_written_task_wins(tmp_path, name, model, said):
    folder = write(tmp_path / name, **model)
    with pytest.raises(CannotPlaceError, match=said):
        spec_of(folder)
    for task in ("generate", "embed", "rerank"):
        assert spec_of(folder, f'task = "{task}"').task == task


@pytest.mark.parametrize(("model", "keys"), [(RERANKER, ""), (CHATTER, 'task = "rerank"')])
def test_qwen3_reranker_scores_by_yes_and_no_after_its_own_prompt(tmp_path, model, keys):
    spec = spec_of(write(tmp_path / "m", **model), keys)
    overrides = json.loads(spec.flag("--hf-overrides"))
    assert overrides["architectures"] == ["Qwen3ForSequenceClassification"]
    assert overrides["classifier_from_token"] == ["no", "yes"]
    pair = [{"role": "query", "content": "Q"}, {"role": "document", "content": "D"}]
    prompt = jinja2.Template(Path(spec.flag("--chat-template")).read_text()).render(messages=pair, instruction="I")
    assert prompt.startswith("<|im_start|>system\nJudge")
    assert prompt.endswith(": I\n<Query>: Q\n<Document>: D<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_an_embedder_that_is_told_to_rerank_stays_an_embedder(tmp_path):
    assert spec_of(write(tmp_path / "m", **EMBEDDER), 'task = "rerank"').flag("--hf-overrides") is None


def test_the_operators_overrides_must_still_make_it_a_reranker(tmp_path):
    folder = write(tmp_path / "m", **RERANKER)
    by_hand = spec_of(folder, """vllm_args = ["--hf_overrides", '{"architectures": ["X"]}']""")
    assert not {"--hf-overrides", "--chat-template"} & set(by_hand.arguments)
    with pytest.raises(CannotPlaceError, match="replaces those that make it a reranker"):
        spec_of(folder, 'vllm_args = ["--hf-overrides.rope_theta", "5"]')


def test_the_checks_of_a_catalog_use_the_task_that_was_read(tmp_path):
    table = f'[models.m]\nsource = "{write(tmp_path / "m", **EMBEDDER)}"\n'
    assert not list(catalog(table + "price = { input = 0.1 }").warnings())
    assert catalog(table + 'fallbacks = ["b"]\n[models.b]\ntask = "embed"').task_of("m") == "embed"
    with pytest.raises(UsageError, match="not another model of the same task"):
        catalog(table + 'fallbacks = ["b"]\n[models.b]\ntask = "generate"')
    with pytest.raises(CannotPlaceError, match="remove kv_tiers"):
        spec_of(tmp_path / "m", "kv_tiers = { memory_gb = 8 }")


def test_the_hub_is_asked_early_only_for_the_task_of_a_model_on_demand(hub_server):
    found = catalog('[models."org/embedder"]\nmin_gpus = 0\n[models."org/small"]\n[models."org/gone"]\nmin_gpus = 0')
    assert list(map(found.task_of, found.config.models)) == ["embed", "generate", "generate"]
    assert not [path for _, path in hub_server.asked if "org/small" in path]
    assert not hub_server.weights_fetched()


def test_planning_reads_the_task_too_and_still_sizes_a_model_that_is_not_served(tmp_path):
    write(tmp_path / "embedder", **EMBEDDER)
    write(tmp_path / "bare", "BertModel")
    embedder, bare = map(Finder(models_file.SHIPPED, tmp_path).find, ("embedder", "bare"))
    assert (embedder.entry.task, "pooling" in embedder.arguments(GPU_TYPES["mi350p"])) == ("embed", True)
    assert "set task" in bare.notes[0]


@pytest.mark.parametrize(("source", "task"), [("Qwen3-Embedding-0.6B", "embed"), ("Qwen3-Reranker-0.6B", "rerank")])
def test_the_stub_reads_no_files_and_knows_these_two_by_name(source, task):
    assert spec_of(f"Qwen/{source}", backend=Backend.STUB).task == task
    assert catalog(f'[models.m]\nsource = "Qwen/{source}"', Backend.STUB).task_of("m") == task
