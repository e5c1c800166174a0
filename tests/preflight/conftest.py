import pytest

from pool.config.schema import Config, PoolTable
from pool.node.preflight.checks import Preflight, runner_for
from pool.node.preflight.evidence import Evidence


@pytest.fixture
def examine():
    async def examine(host, runner=None, **settings):
        config = Config(pool=PoolTable(**settings))
        preflight = Preflight(host, runner or runner_for(host, config, None), config, Evidence(), lambda text: None)
        await preflight.examine(host.gpus())
        return preflight.report({})

    return examine
