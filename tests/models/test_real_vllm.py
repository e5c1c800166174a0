"""What the pool assumes of vLLM's parsers, flags and model types, checked when POOL_VLLM names a vLLM.

To renew the list of model types: python -m tests.models.test_real_vllm
"""

import json
import os
import subprocess
import textwrap

import pytest

from pool.config import vllm_flags, vllm_yaml
from pool.config.schema import Config, PoolTable
from pool.engines.vllm import remote_code
from pool.engines.vllm.command import python_of_engine
from pool.engines.vllm.families import FAMILIES

VLLM = os.environ.get("POOL_VLLM")
pytestmark = pytest.mark.skipif(not VLLM, reason="POOL_VLLM is not set")
ASK = """
import json
from transformers import CONFIG_MAPPING
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.utils.argparse_utils import FlexibleArgumentParser

actions = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())._actions
print(json.dumps({
    "tool_parser": ToolParserManager.list_registered(),
    "reasoning_parser": ReasoningParserManager.list_registered(),
    "model_types": sorted({*CONFIG_MAPPING.keys(), *_CONFIG_REGISTRY}),
    "flags": [action.option_strings for action in actions],
}))
"""


def ask_vllm():
    python = python_of_engine(Config(pool=PoolTable(vllm=VLLM)))
    return json.loads(subprocess.run([*python, "-c", ASK], capture_output=True, check=True).stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def vllm():
    return ask_vllm()


@pytest.mark.parametrize("kind", ["tool_parser", "reasoning_parser"])
def test_every_parser_of_a_family_exists(vllm, kind):
    assert {getattr(family, kind) for family in FAMILIES} - {None, *vllm[kind]} == set()


def test_every_model_type_that_vllm_has_built_in_is_listed(vllm):
    assert set(vllm["model_types"]) - remote_code.BUILT_IN == set()


def test_the_flags_are_spelled_as_the_pool_reads_them(vllm):
    flags = {flag for spellings in vllm["flags"] for flag in spellings if flag.startswith("--")}
    assert {flag for flag in flags if any(it.startswith(flag) for it in flags - {flag})} == vllm_flags.WHOLE_FLAGS
    assert all(list(pair) in vllm["flags"] for pair in vllm_flags.SHORT_FLAGS.items())
    assert all(flag in flags and f"--no-{flag[2:]}" not in flags for flag in vllm_yaml.ONLY_ON)
    assert {flag for family in FAMILIES for tuning in family.gpus.values() for flag in tuning.flags} <= flags


if __name__ == "__main__":
    heading = [line for line in remote_code.MODEL_TYPES.read_text().splitlines() if line.startswith("#")]
    lines = textwrap.wrap(" ".join(ask_vllm()["model_types"]), 120, break_on_hyphens=False)
    remote_code.MODEL_TYPES.write_text("\n".join([*heading, *lines, ""]))
