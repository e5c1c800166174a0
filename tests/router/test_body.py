"""Compares the sliced JSON scanner with Python's own parser."""

import asyncio
import json
import random

import pytest

from router.body import fields, scan
from router.dialects.requests import ROUTES


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices('"\\{}[],: é\n', k=rng.randint(0, 12)))

    match rng.randint(0, 3 if depth < 4 else 1) if depth else 3:
        case 0:
            return text()
        case 1:
            return rng.choice([None, True, 1.5, -3])
        case 2:
            return [random_value(rng, depth + 1) for _ in range(rng.randint(0, 4))]
    return {text(): random_value(rng, depth + 1) for _ in range(rng.randint(1, 4))}


@pytest.mark.parametrize("seed", range(5))
async def test_any_object_splits_the_same_wherever_the_slices_fall(monkeypatch, seed):
    rng = random.Random(seed)
    for _ in range(60):
        monkeypatch.setattr(scan, "SLICE_BYTES", rng.randint(2, 40))
        monkeypatch.setattr(fields, "MAX_VALIDATED_BYTES", rng.randint(0, 30))
        value = random_value(rng)
        text = json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        joined = b"".join(fields.join(await fields.split(bytearray(text.encode()))))
        assert list(json.loads(joined).items()) == list(value.items())


async def test_a_large_body_yields_to_the_loop_after_every_slice():
    body = bytearray(b'{"model":"m","messages":[%b0]}' % (b"0," * 4_000_000))
    parsing, turns = asyncio.create_task(ROUTES[0].parse(body)), 0
    while not parsing.done():
        turns += 1
        await asyncio.sleep(0)
    assert parsing.result().model == "m"
    assert turns >= 2 * (len(body) // scan.SLICE_BYTES)  # once to find its members, once to estimate its tokens
