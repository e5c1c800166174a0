"""A model's parsers, batch budget, tuning and need for remote code come from its files."""

import re

import pytest

from pool.control.resolver import CannotPlaceError
from pool.domain.backend import Backend
from pool.engines.vllm.families import FAMILIES
from tests.models.folders import TEMPLATES, parsers, spec_of, write

LLAMA_3 = {"rope_scaling": {"rope_type": "llama3"}}


def test_every_row_of_the_table_is_valid_and_includes_only_some_models():
    for family in FAMILIES:
        for pattern in (family.config, family.template, family.template_lacks, family.name):
            assert not (pattern and re.search(pattern, "")), family
        assert family.config or family.template or family.token or family.needs_name, family


@pytest.mark.parametrize(
    ("architecture", "template", "config", "wanted"),
    [
        ("Qwen3ForCausalLM", "json_thinks", {}, ("hermes", "qwen3")),
        ("Qwen3ForCausalLM", "past_thoughts", {}, ("hermes", None)),
        ("Qwen3MoeForCausalLM", "xml_calls", {}, ("qwen3_coder", None)),
        ("Qwen2ForCausalLM", "deepseek_r1", {}, (None, "deepseek_r1")),
        ("DeepseekV3ForCausalLM", "plain", {"model_type": "kimi_k2"}, ("kimi_k2", None)),
        ("LlamaForCausalLM", "plain", LLAMA_3, ("llama3_json", None)),
        ("LlamaForCausalLM", "json_calls", LLAMA_3, ("hermes", None)),
        ("NewForCausalLM", "xml_thinks", {}, ("qwen3_coder", "qwen3")),
        ("NewForCausalLM", "plain", {}, (None, None)),
    ],
)
@pytest.mark.parametrize("name", ["support-v3", "gpt-oss-qwen3-coder-mistral"])
def test_the_files_decide_whatever_the_name(tmp_path, name, architecture, template, config, wanted):
    spec = spec_of(write(tmp_path / name, architecture, TEMPLATES[template], config=config))
    assert parsers(spec) == wanted
    assert (spec.flag("--enable-auto-tool-choice") == "") == bool(wanted[0])


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": TEMPLATES["json_calls"]}},
        {"tokenizer_config.json": {"chat_template": [{"template": TEMPLATES[it]} for it in ("plain", "json_calls")]}},
        {"chat_template.json": {"chat_template": TEMPLATES["json_calls"]}, "tokenizer_config.json": "{ broken"},
        {"chat_template.jinja": "\ufeff" + TEMPLATES["json_calls"], "modules.json": {"not": "a list"}},
    ],
)
def test_a_template_is_found_wherever_it_is_kept(tmp_path, files):
    assert parsers(spec_of(write(tmp_path / "m", "NewForCausalLM", files=files))) == ("hermes", None)


def test_a_name_breaks_a_tie(tmp_path):
    folders = [write(tmp_path / f"LFM2.5-{it}", "Lfm2ForCausalLM", TEMPLATES["lfm"]) for it in ("Thinking", "JP")]
    assert [parsers(spec_of(it)) for it in folders] == [("lfm2", "qwen3"), ("lfm2", None)]


@pytest.mark.parametrize(
    ("files", "parser"),
    [
        ({}, None),
        ({"tokenizer.json": None}, None),
        ({"tokenizer.json": {"added_tokens": [{"content": "[TOOL_CALLS]"}]}}, "mistral"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"5": {"content": "[TOOL_CALLS]"}}}}, "mistral"),
        ({"tokenizer.json": None, "tekken.json": "{}"}, "mistral"),
    ],
)
def test_mistrals_parser_goes_only_to_a_tokenizer_that_it_accepts(tmp_path_factory, files, parser):
    folder = tmp_path_factory.mktemp("hub") / "mistralai/Mixtral-8x7B-Instruct-v0.1"
    assert parsers(spec_of(write(folder, "MixtralForCausalLM", TEMPLATES["plain"], files=files))) == (parser, None)


def test_gemma_3_gets_the_pools_template_unless_it_was_trained_on_another(tmp_path):
    own, other = (write(tmp_path / it, "Gemma3ForCausalLM", TEMPLATES[it]) for it in ("gemma", "json_calls"))
    assert spec_of(own).flag("--chat-template").endswith("gemma3_tools.jinja")
    assert (spec_of(other).flag("--chat-template"), parsers(spec_of(other))) == (None, ("hermes", None))


@pytest.mark.parametrize(
    ("architecture", "gigabytes", "backend", "budget"),
    [
        ("Gemma4ForConditionalGeneration", 62, Backend.GPU, "2496"),
        ("Gemma4ForConditionalGeneration", 9, Backend.CPU, "2496"),
        ("Gemma4ForConditionalGeneration", 9, Backend.GPU, None),
        ("LlamaForCausalLM", 62, Backend.GPU, "1024"),
        ("LlamaForCausalLM", 9, Backend.CPU, "512"),
    ],
)
def test_the_batch_budget_follows_the_weights_and_holds_a_video(tmp_path, architecture, gigabytes, backend, budget):
    folder = write(tmp_path / "m", architecture, weight_bytes=gigabytes * 10**9)
    assert spec_of(folder, backend=backend).flag("--max-num-batched-tokens") == budget


@pytest.fixture
def gpt_oss(tmp_path):
    return write(tmp_path / "m", "GptOssForCausalLM")


def test_gpt_oss_is_tuned_only_on_a_real_mi350p(gpt_oss):
    tuned = spec_of(gpt_oss)
    flags = [tuned.flag(it) for it in ("--attention-backend", "--block-size", "--max-num-batched-tokens")]
    assert (flags, tuned.env["AMDGCN_USE_BUFFER_OPS"]) == (["ROCM_AITER_UNIFIED_ATTN", "64", "2048"], "0")
    for other in ({"name": "NVIDIA H100"}, {"backend": Backend.STUB}, {"backend": Backend.CPU}):
        spec = spec_of(gpt_oss, **other)
        assert (spec.flag("--attention-backend"), spec.flag("--block-size"), spec.env) == (None, None, {})


def test_the_operators_flags_and_variables_win_over_the_tuning(gpt_oss, monkeypatch):
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "5")
    keys = 'vllm_args = ["--block_s=16", "-ac.backend", "TRITON_ATTN"]\nenv = { AMDGCN_USE_BUFFER_OPS = 1 }'
    spec = spec_of(gpt_oss, keys)
    assert not {"--block-size", "--attention-backend"} & set(spec.arguments)
    assert spec.env == {"AMDGCN_USE_BUFFER_OPS": "1"}


OWN_CODE = {"auto_map": {"AutoConfig": "configuration.Config"}}
OWN_TOKENIZER = {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization.Tokenizer", None]}}}


@pytest.mark.parametrize(
    ("model", "part"),
    [
        ({"config": OWN_CODE | {"model_type": "nemotron-nas"}}, "architecture"),
        ({"files": OWN_TOKENIZER | {"tokenizer.json": None, "tiktoken.model": "x"}}, "tokenizer"),
    ],
)
def test_a_model_that_needs_its_own_code_waits_for_the_operators_word(tmp_path, model, part):
    folder = write(tmp_path / "m", "NewForCausalLM", **model)
    with pytest.raises(CannotPlaceError, match=f'its {part} needs the Python code.*"--trust-remote-code" to vllm_args'):
        spec_of(folder)
    for flag in ("--trust-remote-code", "--no-trust-remote-code"):
        assert [it for it in spec_of(folder, f'vllm_args = ["{flag}"]').arguments if "remote-code" in it] == [flag]


def test_code_that_vllm_has_built_in_is_neither_asked_for_nor_run(tmp_path):
    config = OWN_CODE | {"model_type": "deepseek_v3"}
    spec = spec_of(write(tmp_path / "m", "DeepseekV3ForCausalLM", config=config, files=OWN_TOKENIZER))
    assert spec.flag("--trust-remote-code") is None
