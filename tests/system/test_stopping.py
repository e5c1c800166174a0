"""Every way of stopping a pool leaves no process behind, and the gentle ways let requests finish."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.running import Pool, eventually, stream_of, survivors

CATALOG = "[models.m-32b-fp8]\n"


def test_down_lets_a_stream_finish_and_returns_once_ray_and_the_engines_are_gone(tmp_path):
    with Pool(tmp_path, CATALOG, ray=True).up("--stub", "1") as pool, ThreadPoolExecutor() as threads:
        started, run_folder = pool.descendants(), (pool.state / "run").resolve()
        chunks = threads.submit(list, stream_of(pool.client(), "m-32b-fp8", 60))
        pool.do("down")
        assert chunks.result()[-1].choices[0].finish_reason == "length"
        assert (survivors(started), pool.process.wait(1), run_folder.exists()) == ([], 0, False)
    assert "Traceback" not in pool.output


def test_a_second_ctrl_c_ends_the_running_requests(tmp_path):
    with Pool(tmp_path, CATALOG).up("--stub", "1") as pool:
        started, stream = pool.descendants(), stream_of(pool.client(), "m-32b-fp8", 10_000)
        pool.process.send_signal(signal.SIGINT)
        eventually(lambda: pool.gpus("state") == ["draining"])
        assert "is stopping" in pool.run("restart").stderr
        pool.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert pool.process.wait(30) == 0
        eventually(lambda: not survivors(started))
    assert "Traceback" not in pool.output


def test_a_pool_that_is_stopped_while_ray_starts_leaves_no_process_and_the_next_start_clears_up(tmp_path):
    run_folders = []
    for signum, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)):
        with Pool(tmp_path, ray=True).up("--stub", "1", wait_s=0) as pool:
            eventually(lambda pool=pool: len(pool.descendants()) > 7)
            started = pool.descendants()
            run_folders.append((pool.state / "run").resolve())
            pool.process.send_signal(signum)
            assert pool.process.wait(30) == status
            eventually(lambda started=started: not survivors(started))
    assert not any(folder.exists() for folder in run_folders)
