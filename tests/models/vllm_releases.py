"""Imitates the command line of each vLLM in vllm_flags.json, which scripts/record_vllm_flags.py writes."""

import argparse
import json
import sys
from functools import cache
from pathlib import Path

from pool.config import models_file
from pool.domain.backend import Backend
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import MI350P_MEMORY_BYTES, Gpu
from pool.domain.kv_tiers import KvTiers
from pool.domain.weights import Weights
from pool.engines.vllm import command
from pool.sizing.shape import from_name

RECORD = Path(__file__).with_name("vllm_flags.json")
MI350P = Gpu("GPU-1", "MI350P", memory_bytes=MI350P_MEMORY_BYTES)


@cache
def releases():
    return json.loads(RECORD.read_text())


def parser_of(version):
    release = releases()[version]
    parser = argparse.ArgumentParser(prog="vllm", add_help=False, usage="vllm serve [model_tag] [options]")
    parser.add_argument("words", nargs="*")
    for kind, flags in release["flags"].items():
        for flag in flags.split():
            if kind == "0":
                parser.add_argument(flag, action="store_true", help=f"Unlike --not-a-flag, {flag} is one.")
            else:
                parsers = f"{{{release['tool_parsers'].replace(' ', ',')}}} or a plugin's name"
                parser.add_argument(
                    flag,
                    nargs=None if kind == "None" else kind,
                    choices=release["choices"].get(flag, "").split() or None,
                    metavar=parsers if flag == "--tool-call-parser" else None,
                )
    return parser


def command_lines(build):
    """Returns the command line of each shipped model, and one more for a group with adapters and KV tiers."""
    document = models_file.read(models_file.SHIPPED)
    document["models"] |= {"group": {"source": "llama-3.3-70b", "gpus_per_replica": 2}, "tuned": {"base": "group"}}
    config, lines = models_file.check(document, models_file.SHIPPED), []
    for name, model in config.managed.items():
        build.require_support(model.vllm_args)
        weights = Weights(from_name(source := config.source_of(name)), source)
        arguments = command.arguments(config, name, Backend.GPU, weights, MI350P, build=build)
        spec = EngineSpec(name, model.task, source, weights, arguments=arguments, share=model.gpu_share)
        lines.append(["serve", "/weights", *spec.arguments_on(MI350P), "--uds", "/run/engine.sock"])
    lines[-1] += KvTiers(10**9).arguments("name")
    return lines


def write_command(path, version):
    """Writes a `vllm` that describes itself and checks its flags as that version does, and then runs the stub."""
    path.with_suffix(".help").write_text(parser_of(version).format_help())
    check = f"from tests.models.vllm_releases import parser_of; parser_of('{version}').parse_args()"
    path.write_text(f"""#!/bin/sh
case "$*" in
  --version) echo "INFO 01-01 Detected platform rocm 7.2.3"; echo {version}+rocm721;;
  "serve --help=all") cat "{path.with_suffix(".help")}";;
  *) PYTHONPATH="{RECORD.parents[2]}" "{sys.executable}" -c "{check}" "$@" &&
    exec "{sys.executable}" -m pool.engines.stub "$@";;
esac
""")
    path.chmod(0o755)
    return path
