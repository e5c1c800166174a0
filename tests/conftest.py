import gc
import os

import pytest
import uvloop
from huggingface_hub import constants, hf_api

from tests import hub
from tests.virtual_time import VirtualTimeLoop


def pytest_asyncio_loop_factories(config, item):
    if item.path.parent.name == "control":
        return {"virtual": VirtualTimeLoop}
    return {"uvloop": uvloop.new_event_loop}


def pytest_collection_modifyitems(items):
    """Starts the slowest files first. Otherwise one worker would still be running them while the other idles."""
    items.sort(key=lambda item: (item.path.name != "test_ray.py", item.path.parent.name not in ("system", "admission")))


def pytest_collection_finish():
    """Keeps the garbage collector from walking every imported module again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _no_settings_from_the_host(monkeypatch):
    for name in [name for name in os.environ if name.startswith("POOL_") or name.endswith("_VISIBLE_DEVICES")]:
        monkeypatch.delenv(name)


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """A fake Hub, which both this process and its children use. The working directory is `tmp_path`."""
    with hub.serving(tmp_path / "hf") as server:
        monkeypatch.chdir(tmp_path)
        for name, value in (server.env | {"POOL_STATE_DIR": str(tmp_path / "state")}).items():
            monkeypatch.setenv(name, value)
        # The Hub's client read its variables when this process imported it.
        url = server.env["HF_ENDPOINT"]
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", server.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.part_bytes = lambda: sum(part.stat().st_size for part in tmp_path.rglob("*.part"))
        server.weights_fetched = lambda: sum(how == "GET" and ".safetensors" in path for how, path in server.asked)
        yield server
