"""The pytest plugin. The stub runs in its own process, so a test's mocks, clocks and event loops cannot affect it."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress

import pytest

from pool.testing import PoolStub

EXIT_S = 5


@pytest.fixture(scope="session")
def _pool_stub_process() -> Iterator[PoolStub]:
    command = [sys.executable, "-P", "-m", "pool.testing"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdin and process.stdout
        try:
            yield PoolStub(process.stdin, process.stdout)
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=EXIT_S)  # with its input closed, the stub removes its files and exits
            process.kill()


@pytest.fixture
def pool_stub(_pool_stub_process: PoolStub) -> Iterator[PoolStub]:
    """gpu-pool's router over an instant stub engine: .openai_base_url, .anthropic_base_url, .reply() and .load()."""
    yield _pool_stub_process
    _pool_stub_process.reset()
