import pytest

from pool.config.schema import Config, PoolTable
from pool.node.preflight.evidence import Evidence
from pool.node.preflight.examiner import Examiner, runner_for


@pytest.fixture
def examine():
    async def examine(host, runner=None, **settings):
        config = Config(pool=PoolTable(**settings))
        examiner = Examiner(host, runner or runner_for(host, config, None), config, Evidence(), lambda text: None)
        await examiner.examine(host.gpus())
        return examiner.report({})

    return examine
