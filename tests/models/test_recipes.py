"""Each model in vLLM's recipes gets the recipes' parsers. The recipes and the configs are other people's data."""

import csv
import json
import re
import tarfile
from pathlib import Path

import pytest

from pool.config.schema import Config, Model
from pool.domain.traits import Traits
from pool.engines.vllm.families import family_of
from pool.engines.vllm.tasks import task_of
from tests.models.folders import SKETCHES, TEMPLATES

DATA = Path(__file__).parents[3] / "shared/data/model-configs"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the recipes are not beside the repository")
# These two parsers are plugins in the models' repositories, and the pool runs no repository's code unasked.
PLUGINS = {"nano_v3": "nemotron_v3", "nemotron_json": ""}


@pytest.fixture(scope="module")
def recipes():
    with (DATA / "parsers.csv").open() as file:
        rows = list(csv.DictReader(file))
    wanted = {row["model"]: [row["tool_parser"], row["reasoning_parser"]] for row in rows}
    for model in ("openai/gpt-oss-120b", "openai/gpt-oss-20b"):
        wanted[model][1] = "openai_gptoss"  # The recipes leave it out, and AMD's profile names it.
    return {model: [PLUGINS.get(parser, parser) for parser in parsers] for model, parsers in wanted.items()}


@pytest.fixture(scope="module")
def configs():
    with tarfile.open(DATA / "configs.tar.gz") as archive:
        files = {Path(it.name).name: archive.extractfile(it).read() for it in archive if it.isfile()}
    return {name.removesuffix("_config.json").replace("--", "/"): json.loads(text) for name, text in files.items()}


def traits_of(model, configs):
    """Returns a sketch of a model's files, with its real config where there is one."""
    architecture, *template = next(it for pattern, it in SKETCHES["models"].items() if re.search(pattern, model))
    config = {"architectures": [architecture]} | ({"model_type": "kimi_k2"} if "Kimi-K2-" in model else {})
    tokens = frozenset(["[TOOL_CALLS]"] if "mistralai" in model else [])
    return Traits(configs.get(model, config), TEMPLATES[template[0]] if template else "", tokens)


def chosen(traits, name):
    family = family_of(traits, name)
    return family and [family.tool_parser or "", family.reasoning_parser or ""]


def test_by_its_files_and_its_name(recipes, configs):
    assert {model: chosen(traits_of(model, configs), model) for model in recipes} == recipes


def test_by_its_name_before_its_files_are_fetched(recipes):
    assert {model: chosen(Traits(), model) for model in recipes} == recipes


def test_by_its_real_config_and_its_name(recipes, configs):
    wanted = {model: parsers for model, parsers in recipes.items() if model in configs}
    assert len(wanted) > 20
    assert {model: chosen(Traits(configs[model]), model) for model in wanted} == wanted


def test_as_a_fine_tune_under_another_name_unless_two_families_have_the_same_files(recipes, configs):
    renamed = {model: chosen(traits_of(model, configs), "acme/support") for model in recipes}
    assert {model: parsers for model, parsers in renamed.items() if parsers != recipes[model]} == {
        "JetBrains/Mellum2-12B-A2.5B-Thinking": ["hermes", ""],
        "LiquidAI/LFM2.5-1.2B-Thinking": ["lfm2", ""],
        "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": ["qwen3_coder", "nemotron_v3"],
        "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16": ["qwen3_coder", "nemotron_v3"],
    }


def test_every_one_of_them_generates(recipes, configs):
    models = {model: traits_of(model, configs) for model in recipes} | {it: Traits(configs[it]) for it in configs}
    catalog = Config(models=dict.fromkeys(models, Model()))
    assert {task_of(catalog, model, traits) for model, traits in models.items()} == {"generate"}
