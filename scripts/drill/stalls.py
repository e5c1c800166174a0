"""One model has four replicas: a sound one, one that stalls for 200 s, one that hangs, and one that answers garbage.

Another model's only replica stalls too, in the middle of a stream.
"""

import asyncio
import time
from itertools import pairwise

from rig import Call, Rig, require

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
            busy_at, killed_at = await _watch(rig, before)
        await streaming
        after = (await rig.status())["gpus"]

    answered_at = {gpu["index"]: [it.ended_at for it in calls if it.replica == gpu["id"]] for gpu in before}
    silent_at = {index: _last_answer_before_silence(calls, before[index]["id"]) for index in (2, 3)}
    left_s = {
        index: max(at for at in busy_at[index] if at < silent_at[index] + 150) - silent_at[index] for index in (2, 3)
    }
    print(f"{len(calls)} requests, of which {sum(bool(it.failure) for it in calls)} failed.")
    print(f"The stalled engine had no request left after {left_s[2]:.1f} s, and the hung one after {left_s[3]:.1f} s.")
    print(f"The hung engine was killed after {killed_at - silent_at[3]:.0f} s.")
    print(f"The stream on the only replica paused for {stream.longest_pause_s:.0f} s.")
    require(not any(call.failure for call in [*calls, stream]), "a request failed")
    require(
        "garbage" in said and not any("!!" in call.answer[0] for call in calls if call.answer), "garbage was served"
    )
    require(max(left_s.values()) <= LEAVES_WITHIN_S, "a silent engine kept its requests")
    require(all(before[it]["engine_pid"] == after[it]["engine_pid"] for it in (0, 1, 2)), "a stalled engine was killed")
    require(max(answered_at[2]) > silent_at[2] + 200, "the stalled engine did not serve again")


async def _watch(rig: Rig, before: list[dict]) -> tuple[dict[int, list[float]], float]:
    """Returns the times at which each GPU had requests, and the time at which the hung engine was replaced."""
    busy_at: dict[int, list[float]] = {gpu["index"]: [] for gpu in before}
    deadline = time.monotonic() + FAULTS_AFTER_S + HANG_TIMEOUT_S + 60
    while (gpus := (await rig.status())["gpus"])[3]["engine_pid"] == before[3]["engine_pid"]:
        require(time.monotonic() < deadline, "the hung engine was not replaced")
        for gpu in (gpu for gpu in gpus if gpu["in_flight"]):
            busy_at[gpu["index"]].append(time.monotonic())
        await asyncio.sleep(0.2)
    return busy_at, time.monotonic()


def _last_answer_before_silence(calls: list[Call], replica: str) -> float:
    """A stream that was moved still names its first replica, so only the answers with no pause count."""
    ends = sorted(it.ended_at for it in calls if it.replica == replica and it.longest_pause_s < 1)
    return next((end for end, later in pairwise(ends) if later - end > 100), ends[-1])
