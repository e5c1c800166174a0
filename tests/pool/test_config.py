import pytest

from pool.config import models_file
from pool.config.diff import differences
from pool.config.schema import Config
from pool.config.vllm_flags import flag_value
from pool.config.warnings import warnings_of
from pool.control.resolver import catalog_of
from pool.domain.backend import Backend
from pool.domain.gpu import MI350P_MEMORY_BYTES
from pool.engines.vllm.command import arguments
from pool.errors import UsageError
from pool.sizing.fit import Fit
from pool.sizing.shape import from_name

EVERYTHING = """
[pool]
rebalance = false
port = 9000

[sla]
enforce = true
ttft_s = 3
tokens_per_s = 30
long_prompts = "flex"
flex_wait_s = 120

[models."org/llama-3.3-70b"]
source = "org/repo"
task = "generate"
aliases = ["large"]
context_length = 32768
min_gpus = 1
max_gpus = 8
vllm = "vllm"
vllm_args = ["--max-num-seqs", 64]
env = { LEVEL = 1 }
price = { input = 0.12, cached_input = 0.03, output = 0.30 }
fallbacks = ["légacy"]
sla = { tokens_per_s = 0 }

[models."légacy"]
urls = ["http://127.0.0.1:9100/v1/"]
api_key_env = "LEGACY_KEY"
"""


@pytest.fixture
def load(tmp_path):
    def load(content, **flags):
        path = tmp_path / "models.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return models_file.load(path, flags)

    return load


def test_every_key_is_read(load):
    config = load(EVERYTHING)
    llama = config.models["org/llama-3.3-70b"]
    assert (llama.vllm_args, llama.env, llama.price.cached_input) == (["--max-num-seqs", "64"], {"LEVEL": "1"}, 0.03)
    sla = config.sla_of("org/llama-3.3-70b")
    assert (sla.ttft_s, sla.tokens_per_s) == (3, 0)
    assert config.models["légacy"].urls == ["http://127.0.0.1:9100"]


@pytest.mark.parametrize(
    "saved",
    [
        EVERYTHING.encode("utf-8-sig"),
        EVERYTHING.encode("utf-16"),
        EVERYTHING.replace("\n", "\r\n").encode("utf-8-sig"),
        EVERYTHING.replace("\n", "\r"),
        EVERYTHING.replace("\n", " \n\n\t").strip(),
        EVERYTHING.replace('"generate"', '"Generate"').replace('"flex"', '"FLEX"'),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "blank lines", "letter case"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved) == load(EVERYTHING)


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        ('[models.a]\ntask = "chat"', ['models.a.task = "chat"', "'generate', 'embed' or 'rerank'"]),
        ('[models.a]\nalias = ["b"]', ['models.a.alias = ["b"]', "Did you mean aliases?", "source, revision, task"]),
        ("[Models.a]", ["Did you mean models?"]),
        ("[models.a]\n[sla]\nttft = 2", ["sla.ttft = 2", "Did you mean ttft_s?"]),
        ("[models.a.price]\nin = 1", ["models.a.price.in", "input, cached_input, output"]),
        ("[models.llama-3.3-70b]", ['needs quotes: [models."llama-3.3-70b"]']),
        ('[models."a/b"]\nmin_gpus = true', ['models."a/b".min_gpus = true', "whole number"]),
        ("[models.a]\nmin_gpus = 3\nmax_gpus = 2", ["min_gpus = 3 is above max_gpus = 2"]),
        ("[models.a]\nsla = { ttft_s = 0 }", ["models.a.sla.ttft_s = 0", "greater than 0"]),
        ("[models.a]\nsla = { ttft_s = nan }", ["models.a.sla.ttft_s = NaN"]),
        ('[models.a]\naliases = "b"', ['aliases = "b"', "use a list"]),
        ('[models.a]\naliases = ["b"]\n[models.b]', ['holds "b", which already names "b"']),
        ('[models.a]\nfallbacks = ["c"]\n[models.b]', ['holds "c"', "valid choices are: b"]),
        ('[models.a]\nurls = ["localhost:9100"]', ['models.a.urls[0] = "localhost:9100"', "http://"]),
        ('[models.a]\nurls = ["http://h:port"]', ["models.a.urls[0]"]),
        ('[models.a]\nurls = ["http://h"]\nmax_gpus = 1', ["remove urls, or max_gpus"]),
        ('[models.a]\nvllm_args = ["--port=1"]', ["remove --port"]),
        ('[models.a]\nvllm_args = ["--tensor_parallel_size", "2"]', ["gpus_per_replica sets it"]),
        ('[models.a]\nvllm_args = ["--dtype half"]', ["two items"]),
        ('[models.a]\nvllm = "\'vllm"', ["models.a.vllm", "quotation"]),
        ('[models."--help"]', ["cannot be a name"]),
        ("[[models]]\nname = 'a'", ["models = [", "use a table"]),
        ("version = 2\n[models.a]", ["version = 2", "must be 1"]),
        ("", ["names no model"]),
        ("[models.a]\nsource = \u201corg/a\u201d", ["line 2", "curly quotes"]),
        ("[models.a]\n\u00a0task = 'embed'", ["U+00A0"]),
        ("[models.a]\n[models.a]", ["only once"]),
        ("[models.org/a]", ["name in quotes"]),
        ("x = " + "[" * 100_000, ["too deeply"]),
        ("#" * (2 << 20), ["1 MiB"]),
        ("[models.a]\n# café".encode("cp1252"), ["not UTF-8 (line 2)"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_mistake_names_the_key_the_value_and_the_choices(load, content, parts):
    with pytest.raises(UsageError) as raised:
        load(content)
    assert [part for part in ["models.toml", *parts] if part not in str(raised.value)] == [], raised.value


def test_flags_win_over_variables_which_win_over_the_file(load, monkeypatch):
    assert load(EVERYTHING, port=None).pool.port == 9000
    monkeypatch.setenv("POOL_PORT", "9001")
    assert load(EVERYTHING).pool.port == 9001
    assert load(EVERYTHING, port=0).pool.port == 0
    monkeypatch.setenv("POOL_PORT", "eighty")
    with pytest.raises(UsageError, match='POOL_PORT = "eighty"'):
        load(EVERYTHING)


@pytest.mark.parametrize("environ", [{}, {"LEGACY_KEY": "a\r\nx-injected: 1"}])
def test_a_missing_or_unsendable_engine_key_names_its_variable(load, environ):
    with pytest.raises(UsageError, match="LEGACY_KEY"):
        catalog_of(load(EVERYTHING), Backend.STUB, models_file.SHIPPED, environ)


def test_the_shipped_catalog_fits_its_gpu_and_calls_tools():
    config = models_file.load(models_file.SHIPPED)
    assert [(model.task, model.max_gpus) for model in config.models.values()] == [
        *[("generate", None)] * 5,
        ("embed", 1),
        ("rerank", 1),
    ]
    shapes = [from_name(config.source_of(name)) for name in config.models]
    assert [round(shape.weight_bytes / 1e9) for shape in shapes[:5]] == [65, 70, 54, 48, 8]
    assert not any(Fit(shape, MI350P_MEMORY_BYTES, shape.max_context).problem for shape in shapes)
    commands = [arguments(config, name, Backend.GPU) for name in config.models]
    parsers = [flag_value(command, "--tool-call-parser") for command in commands]
    assert parsers == ["openai", "llama3_json", "hermes", "mistral", "llama3_json", None, None]
    assert all("--enable-auto-tool-choice" in command for command in commands[:5])
    assert flag_value(commands[0], "--reasoning-parser") == "openai_gptoss"


def test_a_price_that_leaves_out_a_side_is_pointed_out():
    config = Config(
        models={
            "half": {"price": {"input": 1}},
            "meant": {"price": {"input": 1, "output": 0}},
            "embed": {"price": {"input": 1}, "task": "embed"},
            "free": {},
        }
    )
    (warning,) = warnings_of(config)
    assert "half leaves out output" in warning


def test_a_difference_names_each_key_and_keeps_variables_secret():
    old = Config.model_validate({"models": {"a": {"env": {"KEY": "old-secret"}}, "b": {}}})
    changed = {"env": {"KEY": "new-secret"}, "sla": {"ttft_s": 2.0}}
    new = Config.model_validate({"pool": {"port": 9}, "models": {"a": changed, "c": {}}})
    assert list(differences(old, new)) == [
        "~ pool: port 8000 -> 9 (at the next `pool up`)",
        "- model b",
        "~ a: env changes KEY",
        '~ a: sla {} -> {"ttft_s": 2.0}',
        "+ model c",
    ]
