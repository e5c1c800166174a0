"""How many router workers a pool runs."""

from pathlib import Path

import pytest

from pool.config.schema import Config
from pool.control.resolver import catalog_of, url_replicas
from pool.domain.backend import Backend
from pool.domain.desired import DesiredState
from pool.scheduling.router_workers import wanted_workers

URLS = {"urls": [f"http://127.0.0.1:{8100 + index}" for index in range(12)]}


@pytest.mark.parametrize(
    ("backend", "gpus", "model", "setting", "cores", "workers"),
    [
        (Backend.GPU, 4, {}, None, 128, 1),
        (Backend.GPU, 30, {}, None, 128, 8),
        (Backend.GPU, 30, {}, None, 16, 4),
        (Backend.GPU, 30, {}, None, 2, 1),
        (Backend.GPU, 30, URLS, None, 128, 3),
        (Backend.STUB, 30, {}, None, 128, 1),
        (Backend.STUB, 2, {}, 6, 2, 6),
    ],
)
def test_the_number_follows_the_pools_size_and_the_hosts_cores(backend, gpus, model, setting, cores, workers):
    config = Config.model_validate({"pool": {"router_workers": setting}, "models": {"m-7b": model}})
    catalog = catalog_of(config, backend, Path("models.toml"), {})
    desired = DesiredState(catalog, tuple(url_replicas(catalog)), admitted=frozenset(map(str, range(gpus))))
    assert wanted_workers(desired, cores) == workers
