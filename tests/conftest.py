import os

import pytest
import uvloop

from tests.virtual_time import VirtualTimeLoop


def pytest_asyncio_loop_factories(config, item):
    if item.path.parent.name == "control":
        return {"virtual": VirtualTimeLoop}
    return {"uvloop": uvloop.new_event_loop}


def pytest_collection_modifyitems(items):
    """Starts the slowest files first. Otherwise one worker would still be running them while the other idles."""
    items.sort(key=lambda item: (item.path.name != "test_ray.py", item.path.parent.name not in ("system", "admission")))


@pytest.fixture(autouse=True)
def _no_settings_from_the_host(monkeypatch):
    for name in [name for name in os.environ if name.startswith("POOL_")]:
        monkeypatch.delenv(name)
