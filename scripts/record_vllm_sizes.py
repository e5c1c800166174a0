"""Records the cache and the parameters that vLLM's own code gives each config, in tests/planning/vllm_sizes.json.

    VLLM_PYTHON scripts/record_vllm_sizes.py [--archive configs.tar.gz] [--only PATTERN]
    .venv/bin/python -m pytest tests/planning/test_vllm_sizes.py

It needs a CPU build of vLLM, but no weights or network. It builds each language model on PyTorch's meta device, in
16 bits, as the first of 1, 3, 8 and 16 GPUs, and reads each layer's cache spec. A build that fails is recorded with
vLLM's error. The configs are those of tests/planning/small_configs.py, and any in the archive.
"""

import argparse
import json
import os
import re
import runpy
import sys
import tarfile
import tempfile
from collections import Counter
from functools import cache
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, Mock

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "CRITICAL"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "TRANSFORMERS_VERBOSITY": "error"}

import torch
import vllm
from transformers import AutoConfig, PretrainedConfig
from transformers.models.auto import modeling_auto
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe_method
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase
from vllm.utils.torch_utils import get_kv_cache_quant_algo_string, set_default_torch_dtype
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

TESTS = Path(__file__).parents[1] / "tests/planning"
RECORD = TESTS / "vllm_sizes.json"
GPUS = (1, 3, 8, 16)
CONTEXT = 32768
CACHE_BYTES = 8 << 30
Json = dict[str, Any]

YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
# Configs that were written for other engines: vLLM's names for them, and keys that it needs but that size nothing.
RENAMED: dict[str, Json] = {
    "deepseek_ref": {"model_type": "deepseek_v4", "rms_norm_eps": 1e-6, "swiglu_limit": 10.0, "hidden_act": "silu"}
    | {"norm_topk_prob": True, "compress_rope_theta": 160000, "rope_theta": 10000, "rope_scaling": YARN},
    "minimax_m3": {"model_type": "minimax_m3_text", "architectures": ["MiniMaxM3SparseForCausalLM"]},
}
ARCHITECTURES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
)


class Attributes(dict[str, Any]):
    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


class NemotronNasConfig(PretrainedConfig):
    """Stands in for a class that only the model's own repository has."""

    model_type = "nemotron-nas"

    def __init__(self, block_configs: Any = (), **keys: Any) -> None:
        self.block_configs = json.loads(json.dumps(block_configs), object_hook=Attributes)
        self.max_position_embeddings = keys.get("max_position_embeddings")
        super().__init__(**{"hidden_act": "silu", "rms_norm_eps": 1e-5, "tie_word_embeddings": False} | keys)


def stand_in_for_gpu() -> None:
    """Lets a CPU build layers that it has no kernels to run. The layers still make their own cache specs."""
    choose = current_platform.get_attn_backend_cls

    def backend(selected_backend: Any, attn_selector_config: Any, **more: Any) -> str:
        return choose(selected_backend, attn_selector_config._replace(use_sparse=False), **more)

    type(current_platform).get_attn_backend_cls = staticmethod(backend)
    torch.cuda.Event = Mock
    torch.cpu._is_avx512_bf16_supported = lambda: False  # or else every recurrent state would have 32 bits
    moe_config.current_platform = Mock(wraps=current_platform, is_cuda_alike=lambda: True)
    moe_method.select_unquantized_moe_backend = lambda **_: (moe_method.UnquantizedMoeBackend.TRITON, None)
    registry._run_in_subprocess = lambda inspect: inspect()
    if not find_spec("torchvision"):  # only image processors use it, but the models import them
        for module in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
            sys.modules[f"torchvision{module}"] = MagicMock()

    from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
    from vllm.transformers_utils.configs.minimax_m3 import MiniMaxM3TextConfig

    build = MLACommonImpl.__init__
    dense = signature(build).parameters  # a CPU has only the dense kernel, which rejects the sparse one's options
    MLACommonImpl.__init__ = lambda *args, **keys: build(*args, **{key: keys[key] for key in keys if key in dense})
    for config_class in (NemotronNasConfig, MiniMaxM3TextConfig):
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)


def measure(folder: str, gpus: int) -> Json:
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "language_model_only": True}
    engine = EngineArgs(model=folder, dtype="bfloat16", max_model_len=CONTEXT, **options).create_engine_config()
    engine.parallel_config.tensor_parallel_size = distributed.get_tp_group().world_size = gpus
    engine.model_config.verify_with_parallel_config(engine.parallel_config)
    with set_current_vllm_config(engine), set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
        model = initialize_model(engine)
        current_platform.update_block_size_for_backend(engine)
        specs = get_kv_cache_spec(engine)
    figures = Counter(parameters=sum(each.numel() for each in model.parameters()))
    for spec in specs.values():
        if isinstance(spec, MambaSpec):
            figures["state_bytes"] += spec.real_page_size_bytes
        else:
            window = getattr(spec, "sliding_window", None) or getattr(spec, "attention_chunk_size", None)
            each = spec.real_page_size_bytes / spec.block_size
            figures["window_bytes" if window else "bytes_per_token"] += each * (window or 1)
    return figures | (blocks_of(engine, specs) if figures["state_bytes"] else Counter())


def blocks_of(engine: VllmConfig, specs: Json) -> Counter[str]:
    """Returns the blocks in a hybrid's cache, which limit --max-num-seqs, and how many full sessions they hold."""
    engine.cache_config.kv_cache_layout = "LBHNC"
    [layout] = kv_cache_utils.get_kv_cache_configs(engine, [specs], [CACHE_BYTES])
    sessions = kv_cache_utils.get_max_concurrency_for_kv_cache_config(engine, layout)
    return Counter(blocks=layout.num_blocks, sessions=round(sessions, 2))


@cache
def measure_on_each_count(text: str) -> Json:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text)
        for gpus in GPUS:
            try:
                results[str(gpus)] = measure(folder, gpus)
            except Exception as error:
                results[str(gpus)] = {"error": f"{type(error).__name__}: {error}".replace(folder, "")[:120]}
    return results


def record(config: Json) -> Json:
    # A CPU has no kernels for most quantized weights, so the cache's type that they ask for is recorded separately.
    parts = [config, config.get("text_config", {})]
    schemes = [scheme for part in parts if (scheme := part.pop("quantization_config", None))]
    for part in parts:
        part.pop("auto_map", None)
    holder = PretrainedConfig(quantization_config=schemes[0] if schemes else {})
    scheme = ModelArchConfigConvertorBase(holder, holder).get_quantization_config() or {}
    config = {"architectures": [ARCHITECTURES.get(config["model_type"])]} | config
    config |= RENAMED.get(config["model_type"], {})
    return {"kv_dtype": get_kv_cache_quant_algo_string(scheme)} | measure_on_each_count(json.dumps(config))


def configs_in(archive: Path) -> dict[str, Json]:
    with tarfile.open(archive) as files:
        return {Path(each.name).name: json.load(file) for each in files if (file := files.extractfile(each))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--archive", type=Path, help="a tar file of more configs")
    parser.add_argument("--only", default="", help="renew only the configs whose names match this pattern")
    options = parser.parse_args()
    if options.archive and not (options.archive.is_file() and tarfile.is_tarfile(options.archive)):
        parser.error(f"{options.archive} is not a tar file. Give an archive of config.json files.")
    configs = runpy.run_path(str(TESTS / "small_configs.py"))["SMALL_CONFIGS"]
    configs |= configs_in(options.archive) if options.archive else {}
    models = json.loads(RECORD.read_text())["models"] if RECORD.exists() else {}
    stand_in_for_gpu()
    with tempfile.TemporaryDirectory() as root:
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{root}/store", 0, "gloo")
            distributed.initialize_model_parallel()
        for name in filter(re.compile(options.only).search, configs):
            models[name] = record(json.loads(json.dumps(configs[name])))
            print(name, json.dumps(models[name]), flush=True)
    head = json.dumps({"vllm": vllm.__version__, "context": CONTEXT, "cache_bytes": CACHE_BYTES})[:-1]
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(models[name])}" for name in sorted(models))
    RECORD.write_text(f'{head}, "models": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main()
