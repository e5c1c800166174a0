"""Writes small model folders, and resolves them as a pool on real GPUs would."""

import json
import tomllib
from dataclasses import replace
from pathlib import Path

from pool.config import models_file
from pool.control.resolver import catalog_of, resolve
from pool.domain.backend import Backend
from pool.domain.gpu import MI350P_MEMORY_BYTES, Gpu

MI350P = Gpu("GPU-1", "MI350P", memory_bytes=MI350P_MEMORY_BYTES)
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}
SKETCHES = tomllib.loads(Path(__file__).with_name("sketches.toml").read_text("utf-8"))
TEMPLATES = SKETCHES["templates"]


def write(folder, architecture, template="", tokens=(), modules=(), config=None, weight_bytes=5000, files=None):
    """Writes a model. `files` adds files by name, and a None among them leaves one out."""
    contents = {
        "config.json": {"architectures": [architecture], **SMALL, **(config or {})},
        "tokenizer.json": {"added_tokens": [{"content": token} for token in tokens]},
        "chat_template.jinja": template or None,
        "modules.json": [{"type": f"sentence_transformers.models.{module}"} for module in modules] or None,
    }
    folder.mkdir(parents=True)
    for name, content in (contents | (files or {})).items():
        if content is not None:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    with (folder / "model.safetensors").open("wb") as weights:
        weights.truncate(weight_bytes)  # A sparse file takes no room.
    return folder


def catalog(text, backend=Backend.GPU):
    path = Path("/nowhere/models.toml")
    config = models_file.check(tomllib.loads(text), path, {"vllm": "true"})
    return catalog_of(config, backend, path, {})


def spec_of(source, keys="", backend=Backend.GPU, **gpu):
    return resolve(catalog(f'[models.m]\nsource = "{source}"\n{keys}', backend), "m", replace(MI350P, **gpu))


def parsers(spec):
    return spec.flag("--tool-call-parser"), spec.flag("--reasoning-parser")


def adapter_files(rank=8, width=64, layer=1, **config):
    """Returns the files of a LoRA adapter, by name."""
    size = 4 * rank * width
    tensor = {"dtype": "F32", "shape": [rank, width], "data_offsets": [0, size]}
    header = json.dumps({f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_A.weight": tensor}).encode()
    return {
        "adapter_config.json": json.dumps({"peft_type": "LORA", "r": rank, **config}).encode(),
        "adapter_model.safetensors": len(header).to_bytes(8, "little") + header + bytes(size),
    }
