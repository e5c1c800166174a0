"""Agents overload one replica and no run dies; and a long prompt goes through in slices beside short ones."""

import asyncio
import json
import os
import random
import time
from collections import Counter

import anthropic
import openai
from rig import Rig, require

from router.admission import tuning
from router.admission.probes import WORDS

LOOPS, TURNS, ANSWER_TOKENS = 30, 6, 80
CATALOG = '[models.m]\nsource = "amd/Llama-3.3-70B-Instruct-FP8-KV"\nvllm_args = ["--kv-cache-dtype", "fp8"]\n'
SCHEMA = {"type": "object", "properties": {"line": {"type": "integer"}}, "required": ["line"]}
# A small real model. Two cores prefill a few hundred tokens a second, so the targets are scaled to match.
CPU_CATALOG = """
[sla]
ttft_s = 4
tokens_per_s = 2
[models.m]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"
context_length = 8192
vllm_args = ["--max-num-batched-tokens", "32", "--tool-call-parser", "hermes"]
"""


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


async def overload(rig: Rig) -> None:
    """Starts 30 tool-calling loops at once, on the default clients of both SDKs, with no conversation id."""
    rig.write_catalog(CATALOG)
    turns: Counter[int] = Counter()
    system = words(3000)

    async def with_openai(number: int) -> None:
        client = openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="none")
        messages = [{"role": "system", "content": system}, {"role": "user", "content": words(1500)}]
        tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
        for _ in range(TURNS):
            answer = await client.chat.completions.create(
                model="m", messages=messages, tools=tools, tool_choice="required"
            )
            turns[number] += 1
            message = answer.choices[0].message
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": words(1500)}]
            await asyncio.sleep(random.uniform(0.2, 2))

    async def with_anthropic(number: int) -> None:
        client = anthropic.AsyncAnthropic(base_url=rig.url, api_key="none")
        messages = [{"role": "user", "content": words(1500)}]
        asked = {"model": "m", "system": system, "max_tokens": ANSWER_TOKENS, "tool_choice": {"type": "any"}}
        for _ in range(TURNS):
            answer = await client.messages.create(
                messages=messages, tools=[{"name": "read", "input_schema": SCHEMA}], **asked
            )
            turns[number] += 1
            call = next(block for block in answer.content if block.type == "tool_use")
            result = {"type": "tool_result", "tool_use_id": call.id, "content": words(1500)}
            messages += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": [result]}]
            await asyncio.sleep(random.uniform(0.2, 2))

    async with rig.up(1):
        began_at = time.monotonic()
        loops = [(with_anthropic if number % 2 else with_openai)(number) for number in range(LOOPS)]
        errors = await asyncio.gather(*loops, return_exceptions=True)
        (model,) = (await rig.status())["models"]
    died = [error for number, error in enumerate(errors) if error and turns[number]]
    refused = [error for number, error in enumerate(errors) if error and not turns[number]]
    print(
        f"Of {LOOPS} runs, {errors.count(None)} finished, {len(refused)} never began and {len(died)} died, in "
        f"{time.monotonic() - began_at:.0f} s. The pool sent {model['refused']} refusals, and {model['late']} of "
        f"{turns.total()} turns were late."
    )
    require(not died, f"runs died: {died[:3]}")
    require(all(getattr(error, "status_code", None) == 429 for error in refused), f"runs failed: {refused[:3]}")
    require(model["refused"], "the replica was not overloaded")


async def slices(rig: Rig) -> None:
    """Sends a cold, long prompt in each dialect while short streams keep coming. POOL_VLLM selects real vLLM."""
    vllm = os.environ.get("POOL_VLLM")
    rig.write_catalog(f"[pool]\nvllm = {json.dumps(vllm)}\n{CPU_CATALOG}" if vllm else CATALOG)
    # Only a prompt with a long forecast is sliced, and a new pool forecasts a CPU's prefill up to five times too low.
    long_tokens, short_tokens, gap_s = (5000, 20, 8) if vllm else (60_000, 300, 2.5)

    async def ask(path: str, **body: object) -> dict:
        async with rig.session.post(rig.url + path, json={"model": "m", **body}) as response:
            text = await response.text()
            require(response.status == 200, f"{path} answered {response.status}: {text}")
            return {"id": response.headers["x-request-id"], "text": text}

    async def why(answer: dict) -> dict:
        return json.loads(await rig.run("why", answer["id"], "--json"))

    async with rig.up(1, "--cpu" if vllm else "--stub"):
        for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
            messages = [{"role": "user", "content": words(long_tokens)}]
            body = (
                {"input": messages, "max_output_tokens": 4}
                if "responses" in path
                else {"messages": messages, "max_tokens": 4}
            )
            long, shorts = asyncio.create_task(ask(path, **body)), []
            while not (await asyncio.wait([long], timeout=gap_s))[0]:
                short = ask("/v1/completions", prompt=words(short_tokens), max_tokens=20, ignore_eos=True, stream=True)
                shorts.append(asyncio.create_task(short))
            answers = await asyncio.gather(long, *shorts)
            # The ledger is written in batches. On a CPU, the prompt has also used up the flex tier's share of the time.
            await asyncio.sleep(2 + tuning.STANDARD_GONE_S * bool(vllm))
            record, *others = [await why(answer) for answer in answers]
            print(
                f"{path}: {record['prompt_tokens']:,} tokens started in {record['ttft_s']:.1f} s, in "
                f"{record['slices']} slices, with {record['cached_tokens']} billed as cached. The slowest of "
                f"{len(others)} short prompts started in {max(each['ttft_s'] for each in others):.2f} s."
            )
            require(record["slices"] > 1, "no slice was cut off")
            require(not any(each["missed"] for each in others), "a short prompt missed the SLA")
