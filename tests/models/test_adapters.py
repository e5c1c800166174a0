"""What the pool checks of a LoRA adapter before any engine sees it."""

import json
from pathlib import Path

import pytest

from pool.control.resolver import resolve
from pool.domain.backend import Backend
from pool.errors import PoolError, UsageError
from tests import hub
from tests.in_process import run_pool
from tests.models.folders import MI350P, adapter_files, catalog, spec_of, write

CONFIG, WEIGHTS = adapter_files()


@pytest.fixture
def resolved(tmp_path):
    base = write(tmp_path / "base", "LlamaForCausalLM")
    (folder := tmp_path / "adapter").mkdir()

    def with_files(files, base_keys=""):
        for name, content in files.items():
            (folder / name).write_bytes(content)
        found = catalog(f'[models.m]\nsource = "{base}"\n{base_keys}\n[models.x]\nbase = "m"\nsource = "{folder}"')
        resolve(found, "m", MI350P)
        return found.unservable.get("x") or found.adapters["x"]

    return with_files


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (adapter_files(rank=128), "its rank is 128, and m takes 64; add --max-lora-rank 128"),
        (adapter_files(rank_pattern={"q_proj": 65}), "its rank is 65, and m takes 64; add --max-lora-rank 128"),
        (adapter_files(width=32), "trained on another model"),
        (adapter_files(layer=2), "trained on another model"),
        (adapter_files(use_dora=True), "sets use_dora, which vLLM refuses"),
        (adapter_files(modules_to_save=["lm_head"]), "sets modules_to_save"),
        (adapter_files(peft_type="IA3"), "serves only LORA"),
        (adapter_files(r="8"), "gives no rank"),
        ({CONFIG: adapter_files()[CONFIG]}, f"holds no {WEIGHTS}"),
        (adapter_files() | {WEIGHTS: b"version https://git-lfs"}, "is not a safetensors file"),
        (adapter_files() | {WEIGHTS: adapter_files()[WEIGHTS][:500]}, "is cut short"),
        (adapter_files() | {CONFIG: b"{"}, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_cannot_be_served_says_why(resolved, files, expected):
    assert expected in resolved(files)


def test_the_base_decides_the_highest_rank(resolved):
    assert resolved(adapter_files(rank=128), 'vllm_args = ["--max-lora-rank", "128"]').base == "m"


def test_the_pool_chooses_no_slots_that_vllm_would_refuse(resolved, tmp_path):
    keys = 'vllm_args = ["--max-cpu-loras", "8"]\n[models.x]\nbase = "m"'
    assert spec_of(tmp_path / "base", keys).adapter_slots == 8
    with pytest.raises(PoolError, match="--max-lora-rank takes 1, 8, 16"):
        resolved({}, 'vllm_args = ["--max-lora-rank", "96"]')


def test_new_files_in_the_same_folder_are_a_new_version(resolved):
    first, same, second = resolved(adapter_files()), resolved({}), resolved(adapter_files(rank=16))
    assert first.engine_name == same.engine_name != second.engine_name


def test_an_adapter_without_a_base_is_told_to_name_one(resolved, tmp_path):
    resolved(adapter_files())
    for backend in (Backend.GPU, Backend.STUB):
        with pytest.raises(PoolError, match="is a LoRA adapter; set base"):
            spec_of(tmp_path / "adapter", backend=backend)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[models.llama]\n[models.x]\nbase = "lama"', "Did you mean llama?"),
        ('[models.x]\nbase = "x"', "is not an adapter itself"),
        ('[models.m]\nurls = ["http://m"]\n[models.x]\nbase = "m"', "runs on the pool's own GPUs"),
        ('[models.m]\n[models.x]\nbase = "m"\nmin_gpus = 2', "set min_gpus on m instead"),
        ("[models.m]\ngpus_per_replica = 2\ngpu_share = 0.5", "remove gpus_per_replica or gpu_share"),
        ("[models.m]\ngpus_per_replica = 4\nmin_gpus = 5\nmax_gpus = 7", "raise max_gpus to 8"),
        ('[models.m]\ngpu_share = 0.5\nvllm_args = ["--gpu-memory-utilization=0.4"]', "set the same thing"),
    ],
)
def test_a_mistake_in_the_keys_names_its_cure(text, expected):
    with pytest.raises(UsageError) as error:
        catalog(text)
    assert expected in str(error.value)


def test_an_adapter_is_checked_on_the_hub_and_downloaded_like_a_model(hub_server, monkeypatch):
    monkeypatch.setitem(hub.REPOSITORIES, "org/tuned", adapter_files() | {"optimizer.pt": b"not needed"})
    monkeypatch.setitem(hub.REPOSITORIES, "org/dora", adapter_files(use_dora=True))
    tables = (f'[models."org/{name}"]\nbase = "org/small"\n' for name in ("tuned", "dora"))
    Path("models.toml").write_text('[models."org/small"]\n' + "".join(tables))
    for state in ("downloaded", "present"):
        _, tuned, dora = json.loads(run_pool("pull", "--json").stdout)["models"]
        assert tuned["state"] == state and "use_dora" in dora["problem"]
        assert {it.name: it.read_bytes() for it in Path(tuned["path"]).iterdir()} == adapter_files()
