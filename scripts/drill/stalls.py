"""One model has four replicas: a sound one, one that stalls for 200 s, one that hangs, and one that answers garbage.

Another model's only replica stalls too, in the middle of a stream.
"""

import asyncio
import json
import time

from rig import Call, Rig, Status, require

HANG_TIMEOUT_S, FAULTS_AFTER_S, LEAVES_WITHIN_S = 230, 40, 10
CATALOG = f'[pool]\nhang_timeout_s = {HANG_TIMEOUT_S}\n[models."only-8b"]\nmax_gpus = 1\n[models."a-32b-fp8"]\n'
FAULTS = {0: f"stall@{FAULTS_AFTER_S}", 2: f"stall@{FAULTS_AFTER_S}", 3: f"hang@{FAULTS_AFTER_S}", 4: "garbage"}


async def drill(rig: Rig) -> None:
    rig.write_catalog(CATALOG)
    async with rig.up(4, flags=[f"--plant={index}={fault}" for index, fault in FAULTS.items()]):
        before = (await rig.status())["gpus"]
        body = {"model": "only-8b", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "stream": True}
        stream = Call(time.monotonic(), body | {"max_tokens": 10_000, "stream_options": {"include_usage": True}})
        streaming = asyncio.create_task(rig.send(stream))
        async with rig.traffic(["a-32b-fp8"], rate=10) as calls:
            refusal = await rig.start("add-gpu", stdout=asyncio.subprocess.DEVNULL, stderr=asyncio.subprocess.PIPE)
            said = (await refusal.communicate())[1].decode()
            killed_at = await _until_replaced(rig, before[3])
        await streaming
        after = (await rig.status())["gpus"]

    records = list(map(json.loads, (rig.folder / "state/logs/requests.log").read_text().splitlines()))
    stalled, hung = (
        [it["ended_at"] - it["duration_s"] for it in records if it["lost_replica"] == gpu["id"]] for gpu in before[2:]
    )
    print(f"{len(calls)} requests, of which {sum(bool(it.failure) for it in calls)} failed.")
    print(f"The longest took {max(it.ended_at - it.started_at for it in calls):.1f} s.")
    for name, lost in {"stalled": stalled, "hung": hung}.items():
        print(f"The {name} engine lost {len(lost)} requests, which were all sent within {max(lost) - min(lost):.1f} s.")
        require(max(lost) - min(lost) <= LEAVES_WITHIN_S, f"the {name} engine stayed in the routing")
    print(f"The hung engine was replaced after {killed_at - min(hung):.0f} s.")
    print(f"The stream on the only replica paused for {stream.longest_pause_s:.0f} s.")
    require(not any(call.failure for call in [*calls, stream]), "a request failed")
    require("garbage" in said and not any("!!" in it.answer[0] for it in calls if it.answer), "garbage was served")
    require(all(before[it]["engine_pid"] == after[it]["engine_pid"] for it in (0, 1, 2)), "a stalled engine was killed")
    served_at = (it["ended_at"] for it in records if it["replica"] == before[2]["id"])
    require(max(served_at) > min(stalled) + 200, "the stalled engine did not serve again")


async def _until_replaced(rig: Rig, gpu: Status) -> float:
    deadline = time.monotonic() + FAULTS_AFTER_S + HANG_TIMEOUT_S + 60
    while (await rig.status())["gpus"][gpu["index"]]["engine_pid"] == gpu["engine_pid"]:
        require(time.monotonic() < deadline, "the hung engine was not replaced")
        await asyncio.sleep(0.5)
    return time.time()
