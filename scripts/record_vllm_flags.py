"""Puts the shipped catalog's command lines through the argument parser of each vLLM wheel, and records its flags.

    pip download --no-deps vllm==VERSION
    .venv/bin/python scripts/record_vllm_flags.py VLLM_PYTHON WHEEL...

VLLM_PYTHON is a Python that has the wheel's dependencies. It needs no GPU. The record is tests/models/vllm_flags.json,
with which tests/models/test_versions.py checks the same command lines without a download.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from pool.domain.vllm_build import QUESTIONS, Build
from tests.models.vllm_releases import RECORD, command_lines

QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
WITHOUT_GPU = """
from vllm import platforms
from vllm.platforms.cpu import CpuPlatform
platforms.current_platform = CpuPlatform()
"""
COMMAND = "from vllm.entrypoints.cli.main import main; main()"
PARSE = """
import argparse, json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum

parser = FlexibleArgumentParser()
actions = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))._actions
for line in json.loads(sys.argv[1]):
    args = parser.parse_args(line)
    ServeSubcommand().validate(args)
    assert args.tool_call_parser in (None, *ToolParserManager.list_registered()), line
    assert args.reasoning_parser in ("", *ReasoningParserManager.list_registered()), line
    assert args.attention_backend in (None, *AttentionBackendEnum.__members__), line
shown = [it for it in actions if it.help != argparse.SUPPRESS]
print(json.dumps({
    "flags": {name: it.nargs for it in shown for name in it.option_strings if name.startswith("--")},
    "choices": {name: list(map(str, it.choices)) for it in shown for name in it.option_strings if it.choices},
    "tool_parsers": ToolParserManager.list_registered(),
    "reasoning_parsers": ReasoningParserManager.list_registered(),
}))
"""


def record(python: str, wheel: Path) -> tuple[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if not name.endswith(".so")])
        env = os.environ | QUIET | {"PYTHONPATH": os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])}

        def run(code: str, *args: str) -> str:
            command = [python, "-c", WITHOUT_GPU + code, *args]
            return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

        build = Build.parse(*(run(COMMAND, *question) for question in QUESTIONS))
        lines = command_lines(build)
        found = json.loads(run(PARSE, json.dumps(lines)).splitlines()[-1])
    if (build.flags, build.tool_parsers) != (found["flags"].keys(), set(found["tool_parsers"])):
        sys.exit(f"The pool misreads the help of {build.name}: {sorted(build.flags ^ found['flags'].keys())}")
    print(f"{build.name} takes all {len(lines)} command lines, and the pool reads its {len(build.flags)} flags.")
    used, flags = {arg for line in lines for arg in line}, found["flags"]
    return build.version, {
        "flags": {str(kind): " ".join(sorted(it for it in flags if flags[it] == kind)) for kind in {*flags.values()}},
        "choices": {flag: " ".join(values) for flag, values in found["choices"].items() if flag in used},
        **{kind: " ".join(found[kind]) for kind in ("tool_parsers", "reasoning_parsers")},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", metavar="VLLM_PYTHON")
    parser.add_argument("wheels", metavar="WHEEL", type=Path, nargs="+")
    options = parser.parse_args()
    known = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    known |= dict(record(options.python, wheel) for wheel in options.wheels)
    RECORD.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n")
