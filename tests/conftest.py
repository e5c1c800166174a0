import os

import pytest
import uvloop


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


def pytest_collection_modifyitems(items):
    """The system tests' files are the slowest. Started last, one would run on while the other worker idles."""
    items.sort(key=lambda item: item.path.parent.name != "system")


@pytest.fixture(autouse=True)
def _no_settings_from_the_host(monkeypatch):
    for name in [name for name in os.environ if name.startswith("POOL_")]:
        monkeypatch.delenv(name)
