"""Cards that come, go and go bad, on a made-up GPU host whose `vllm` is the stub."""

import shutil
import socket
import sys

from pool.interpreter import python_module
from pool.node.child import Child
from tests.running import Pool, eventually, steady_load
from tests.sysfs import attach, write

CATALOG = '[models.m]\nsource = "./m-32b"\nmax_gpus = 2\n'
PROBE = """#!/bin/sh\necho 'probe answer: {"outcome": "passed", "gb_per_s": [50]}'\n"""
VLLM = f"""#!/bin/sh
[ ! -e "broken-$ROCR_VISIBLE_DEVICES" ] || {{ echo "RuntimeError: HIP error: device-side assert"; exit 1; }}
exec "{sys.executable}" -m pool.engines.stub "$1" m-32b-fp8 $(shift 2; echo "$@")
"""


def test_bad_cards_leave_spares_take_over_and_all_of_it_survives_renumbering(tmp_path):
    sysfs = tmp_path / "sys"
    for name, text in {"python": PROBE, "vllm": VLLM, "m-32b/config.json": "{}", "m-32b/model.safetensors": ""}.items():
        write(tmp_path / name, text)
        (tmp_path / name).chmod(0o755)
    paths = [attach(sysfs, node, unique_id=node, bus=0x10 * node + 3) for node in (1, 2, 3)]
    (tmp_path / "broken-GPU-0000000000000001").touch()
    write(tmp_path / "site/sitecustomize.py", "import pool.control.reconciler; pool.reconciler.FIRST_BACKOFF_S = 0")
    pool = Pool(tmp_path, CATALOG, POOL_SYSFS=str(sysfs), POOL_VLLM=str(tmp_path / "vllm"))
    pool.env["PYTHONPATH"] = str(tmp_path / "site")
    with pool.up():
        eventually(lambda: pool.cards("state") == ["quarantined", "ready", "ready"])
        assert "device-side assert" in pool.cards("detail")[0]
        attach(sysfs, 4, unique_id=4, bus=0x03)
        eventually(lambda: pool.cards("state") == ["free", "quarantined", "ready", "ready"])
        with steady_load(pool, "m", "m"):
            write(paths[1][-1] / "ras/umc_err_count", "ue: 1\nce: 0")
            eventually(lambda: pool.cards("state") == ["free", "quarantined", "quarantined", "ready"])
            assert "1 uncorrectable" in pool.run("add-gpu", "0000:23:00.0").stderr
            (tmp_path / "broken-GPU-0000000000000001").unlink()
            pool.do("add-gpu", "GPU-0000000000000001")
        pool.do("remove-gpu", "0")

    shutil.rmtree(sysfs)
    for node, unique_id in enumerate((2, 1, 4), 1):
        attach(sysfs, node, unique_id, bus=0x10 * node + 3)
    with pool.up():
        states = [(gpu_id[-1], state) for gpu_id, state in pool.cards("id", "state")]
        assert states == [("2", "quarantined"), ("1", "ready"), ("4", "free")]


def test_urls_are_swapped_with_no_request_lost_and_only_for_ones_that_answer(tmp_path):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    old, new, dead = (f'[models.m]\nurls = ["http://127.0.0.1:{each.getsockname()[1]}"]\n' for each in servers)
    servers.pop().close()
    stub = [*python_module("pool.engines.stub"), "serve", "m-32b-fp8", "--fd"]
    engines = [Child([*stub, str(each.fileno())], tmp_path / "log", pass_fds=[each.fileno()]) for each in servers]
    try:
        with Pool(tmp_path, old).up() as pool, steady_load(pool, "m", "m"):
            write(tmp_path / "models.toml", dead)
            assert "None of the new urls" in pool.run("apply").stderr
            write(tmp_path / "models.toml", new)
            pool.do("apply")
            engines[0].signal(9)
            assert [each["url"] in new and each["ready"] for each in pool.status()["urls"]] == [True]
    finally:
        for engine, server in zip(engines, servers, strict=True):
            engine.signal(9)
            server.close()
