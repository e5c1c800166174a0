"""A whole catalog on 12 GPUs: two groups of four, a large model, adapters and a shared GPU. Then a GPU fails."""

import asyncio
import time
from collections import Counter

from rig import Call, Rig, Status, require

ADAPTERS = [f"tuned-{number}" for number in range(10)]
CATALOG = """
[models.coder]
source = "Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8"
gpus_per_replica = 4
min_gpus = 8
[models.large]
source = "amd/Llama-3.3-70B-Instruct-FP8-KV"
max_gpus = 1
[models.small]
source = "amd/Llama-3.1-8B-Instruct-FP8-KV"
min_gpus = 2
[models.embed]
source = "Qwen/Qwen3-Embedding-0.6B"
task = "embed"
gpu_share = 0.25
[models.rerank]
source = "BAAI/bge-reranker-v2-m3"
task = "rerank"
gpu_share = 0.25
[models.guard]
source = "guard-1b"
gpu_share = 0.25
""" + "".join(f'[models.{name}]\nbase = "small"\n' for name in ADAPTERS)
FABRIC_FAULT, FAILING_GPU, FAILS_AFTER_S = {0, 2}, 4, 90
SCORING = {
    "embeddings": {"model": "embed", "input": "word " * 300},
    "rerank": {"model": "rerank", "query": "word", "documents": ["word " * 300] * 4},
}


async def drill(rig: Rig) -> None:
    rig.write_catalog(CATALOG)
    plants = ["--plant", "0,2=corrupt-copies", "--plant", f"{FAILING_GPU}=ecc-errors@{FAILS_AFTER_S}"]
    async with rig.up(12, flags=plants):
        before = await rig.status()
        print(await rig.run("status"))
        hit = set(before["gpus"][FAILING_GPU]["group"])
        require(len(_groups(before)) == 2 and len(hit) == 4, f"the groups are {_groups(before)}")
        require(["embed", "guard", "rerank"] in [sorted(it["models"]) for it in before["gpus"]], "no GPU is shared")
        scoring = asyncio.create_task(_score(rig, statuses := Counter[int]()))
        async with rig.traffic(["coder"] * 4 + ["large", "small", "guard", *ADAPTERS], rate=12) as calls:
            await rig.until_status(lambda it: all(it["gpus"][index]["model"] is None for index in hit))
            began_at = time.monotonic()
            print(await rig.run("add-gpu"))
            print(f"The group served again {time.monotonic() - began_at:.0f} s after `pool add-gpu`.")
            recovered_at = time.monotonic()
            await asyncio.sleep(15)
        scoring.cancel()
        after = await rig.status()
        _check_gpus(before, after, hit)
        _check_calls(calls, recovered_at, statuses)
        billed = Counter(row["model"] for row in rig.ledger_rows().values())
        require(all(billed[name] for name in ADAPTERS), f"the ledger has rows only for {sorted(billed)}")


def _groups(status: Status) -> set[tuple[int, ...]]:
    return {tuple(gpu["group"]) for gpu in status["gpus"] if gpu["group"]}


def _check_gpus(before: Status, after: Status, hit: set[int]) -> None:
    print(f"The groups were {sorted(_groups(before))}, and are {sorted(_groups(after))}.")
    require(after["ready"] and len(_groups(after)) == 2, "the group did not come back")
    require(after["gpus"][FAILING_GPU]["state"] == "quarantined", "the GPU that failed is still in use")
    require(not any(FABRIC_FAULT.issubset(it) for it in _groups(before) | _groups(after)), "a group spans the fault")
    gone = {it["engine_pid"] for it in before["replicas"]} - {it["engine_pid"] for it in after["replicas"]}
    require(gone == {before["gpus"][index]["engine_pid"] for index in hit}, "an engine outside the group was touched")


def _check_calls(calls: list[Call], recovered_at: float, statuses: Counter[int]) -> None:
    failures = Counter((call.body["model"], call.failure) for call in calls if call.failure)
    print(f"{len(calls)} chats, with these failures: {dict(failures)}. The scoring got {dict(statuses)}.")
    require(not failures and set(statuses) == {200}, "requests failed")
    later = {call.replica for call in calls if call.body["model"] == "coder" and call.started_at > recovered_at}
    require(len(later) == 2, f"only {later} served the group's model afterwards")


async def _score(rig: Rig, statuses: Counter[int]) -> None:
    while True:
        for path, body in SCORING.items():
            async with rig.session.post(f"{rig.url}/v1/{path}", json=body) as response:
                statuses[response.status] += 1
        await asyncio.sleep(0.2)
