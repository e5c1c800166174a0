import pytest

from tests.control.harness import VirtualPool


@pytest.fixture
async def up():
    """Starts a virtual pool. Afterwards no GPU may have been given twice, and no loop may be failing."""
    pools = []

    async def start(*args, wait=True, prepare=lambda pool: None, **options):
        pools.append(pool := VirtualPool(*args, **options))
        prepare(pool)
        return await pool.start(wait)

    yield start
    for pool in pools:
        problems = dict(pool.plane.supervisor.problems)
        await pool.kill()
        assert (pool.launcher.double_bookings, problems) == ([], {})
