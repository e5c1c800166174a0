"""Compares our reading of a config.json with what vLLM built from it. scripts/record_vllm_sizes.py made the record."""

import json
import tarfile
from functools import cache
from pathlib import Path

import pytest

from pool.sizing.architecture import Architecture
from pool.sizing.families import FAMILIES
from pool.sizing.fit import Fit
from tests.planning.small_configs import SMALL_CONFIGS

ARCHIVE = Path(__file__).parents[3] / "shared/data/model-configs/configs.tar.gz"
RECORD = json.loads(Path(__file__).with_name("vllm_sizes.json").read_text())
LONG = 1 << 20  # more tokens than any window

needs_archive = pytest.mark.skipif(not ARCHIVE.exists(), reason="the published models' configs are absent")


@cache
def published():
    with tarfile.open(ARCHIVE) as files:
        return {Path(each.name).name: json.load(file) for each in files if (file := files.extractfile(each))}


def cases(wanted=lambda record: True):
    names = [name for name, record in RECORD["models"].items() if wanted(record)]
    return [pytest.param(name, marks=[] if name in SMALL_CONFIGS else needs_archive) for name in names]


def shape_of(name, **changes):
    return Architecture((SMALL_CONFIGS.get(name) or published()[name]) | changes).shape(None)


def builds_of(name):
    """Returns our shape in 16 bits, as vLLM built it, and vLLM's figures for each number of GPUs."""
    figures = {int(gpus): each for gpus, each in RECORD["models"][name].items() if gpus.isdigit()}
    return shape_of(name, quantization_config=None).with_kv_dtype("bfloat16"), figures


def test_every_known_family_has_been_built_in_vllm():
    assert {name.split()[0] for name in SMALL_CONFIGS} == set(FAMILIES)
    assert set(SMALL_CONFIGS) <= set(RECORD["models"])


@needs_archive
def test_every_published_config_has_been_built_in_vllm():
    assert set(published()) == set(RECORD["models"]) - set(SMALL_CONFIGS)


@pytest.mark.parametrize("name", cases())
def test_the_cache_on_each_gpu_is_vllms(name):
    shape, builds = builds_of(name)
    assert not shape.unknown_layout and "error" not in builds[1]
    for gpus, built in builds.items():
        if "error" not in built:
            part = shape.on_each_of(gpus)
            window_bytes = part.kv_bytes(LONG) - LONG * part.kv_bytes_per_token
            assert part.kv_bytes_per_token == pytest.approx(built.get("bytes_per_token", 0), abs=1)
            assert window_bytes == pytest.approx(built.get("window_bytes", 0), rel=0.002)
            assert part.state_bytes == pytest.approx(built.get("state_bytes", 0), rel=0.02 * (gpus > 1))


@pytest.mark.parametrize("name", cases())
def test_a_number_of_gpus_is_allowed_if_vllm_can_build_the_model_on_it(name):
    shape, builds = builds_of(name)
    assert [gpus for gpus in builds if shape.split_problem(gpus)] == [n for n in builds if "error" in builds[n]]


@pytest.mark.parametrize("name", cases())
def test_the_parameters_are_those_that_vllm_builds(name):
    shape, builds = builds_of(name)
    assert shape.parameters == pytest.approx(builds[1]["parameters"], rel=0.02)


@pytest.mark.parametrize("name", cases())
def test_the_cache_has_8_bits_where_the_checkpoint_tells_vllm_so(name):
    shape = shape_of(name)
    is_8_bit = shape.kv_bytes(LONG) < shape.with_kv_dtype("bfloat16").kv_bytes(LONG)
    assert is_8_bit == str(RECORD["models"][name]["kv_dtype"]).startswith("fp8")


@pytest.mark.parametrize("name", cases(lambda record: "blocks" in record["1"]))
def test_a_hybrids_streams_and_sessions_fit_vllms_blocks(name):
    shape, builds = builds_of(name)
    for gpus in (1, 8):
        fit = Fit(shape, 1 << 50, RECORD["context"], fixed_cache_bytes=RECORD["cache_bytes"], gpus=gpus)
        assert builds[gpus]["sessions"] < fit.max_streams <= builds[gpus]["blocks"]
        assert fit.kv_tokens / fit.context == pytest.approx(builds[gpus]["sessions"], rel=0.15)
