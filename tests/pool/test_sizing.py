import json

import pytest

from pool.domain.gpu import MI350P_MEMORY_BYTES
from pool.sizing import model_files
from pool.sizing.architecture import Architecture
from pool.sizing.fit import Fit
from pool.sizing.shape import from_name

LLAMA_70B = {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}


def test_a_70b_model_caches_160_kb_a_token_in_fp8():
    assert Architecture(LLAMA_70B).shape(70e9).with_kv_dtype("fp8").kv_bytes(1) == 163_840


def test_a_windowed_layer_caches_only_its_window():
    layers = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 40}
    shape = Architecture({"text_config": LLAMA_70B | layers}).shape(70e9)
    assert shape.kv_bytes(1000) == (40 * 1000 + 40 * 128) * 4096


def test_a_refusal_gives_the_numbers_and_the_way_out():
    assert Fit(Architecture(LLAMA_70B).shape(70e9), MI350P_MEMORY_BYTES, 131_072).problem is None
    long = Fit(Architecture(LLAMA_70B).shape(70e9), MI350P_MEMORY_BYTES, 500_000).problem
    assert all(
        part in long for part in ("70.0 GB of weights", "163.8 GB of KV", "141.2 GB", "144 GiB", "context_length")
    )
    assert "lower precision" in Fit(Architecture(LLAMA_70B).shape(141e9), MI350P_MEMORY_BYTES).problem


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("anything", 8),
        ("org-7b/chat", 8),
        ("qwen-72b-fp8", 72.7),
        ("Qwen2.5-7B-FP4", 4.2),
        ("SmolLM2-135M", 0.3),
        ("0b", 8),
    ],
)
def test_the_stub_sizes_a_model_by_its_name(name, gigabytes):
    assert round(from_name(name).weight_bytes / 1e9, 1) == gigabytes


def test_only_one_form_of_the_weights_is_fetched():
    names = [
        "consolidated.safetensors",
        "model-1-of-2.safetensors",
        "original/a.json",
        "1_Pooling/config.json",
        "tekken.json",
    ]
    assert model_files.weight_files(names) == ["consolidated.safetensors"]
    assert model_files.supporting_files([*names, "README.md"]) == ["1_Pooling/config.json", "tekken.json"]


@pytest.mark.parametrize("has_index", [True, False])
def test_an_interrupted_download_is_not_taken_for_a_model(tmp_path, has_index):
    shards = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]
    if has_index:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    for name, text in {"._model": "\0", "pytorch_model.bin": '{"weight_map": null}'}.items():
        (tmp_path / f"{name}.index.json").write_text(text)
    for shard in shards:
        assert not model_files.is_complete(tmp_path)
        (tmp_path / shard).touch()
    assert model_files.is_complete(tmp_path)


def test_the_quantization_in_a_file_beside_the_config_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    plain = model_files.shape_or_guess(str(tmp_path))
    scheme = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(scheme))
    shape = model_files.shape_or_guess(str(tmp_path))
    assert (shape.weight_bytes, shape.kv_bytes(1)) == (plain.weight_bytes / 2, plain.kv_bytes(1) / 2)
