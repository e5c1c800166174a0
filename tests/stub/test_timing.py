"""The stub's scheduler and timing, in virtual time."""

import os
import random
import time

import pytest

from pool.engines.stub.cache import block_hashes
from pool.engines.stub.neighbours import Neighbours
from pool.engines.stub.scheduler import Limits, Scheduler, Sequence
from pool.engines.stub.timing import MI350P, Timing, Work
from pool.sizing.fit import Fit
from pool.sizing.shape import from_name


def scheduler_for(name, **limits):
    shape = from_name(name)
    kv_tokens = int(Fit(shape, MI350P.memory_bytes).cache_bytes / shape.kv_bytes_per_token)
    return Scheduler(Timing(shape), Limits(**{"kv_tokens": kv_tokens} | limits))


def closed_loop(name, users, seconds):
    """Simulates users who send 2,048 tokens and get 256. Returns tokens/s, the worst TTFT and the slowest stream."""
    scheduler, now, tokens, ttfts, paces = scheduler_for(name), 0.0, 0, [], []
    sent_at, first_at = {}, {}

    def send(output_tokens=256):
        sent_at[sequence := Sequence(2048, output_tokens)] = now
        scheduler.add(sequence)

    for user in range(users):
        send(256 * (user + 1) // users)  # staggered, as real users are
    warm_at = seconds / 4
    while now < seconds:
        step = scheduler.step()
        now += step.duration_s
        tokens += len(step.advanced) * (now > warm_at)
        for sequence in step.advanced:
            first_at.setdefault(sequence, now)
            if sequence.finished:
                if sent_at[sequence] > warm_at:
                    ttfts.append(first_at[sequence] - sent_at[sequence])
                    paces.append(255 / (now - first_at[sequence]))
                send()
    return tokens / (seconds - warm_at), max(ttfts), min(paces)


def time_to_drain(scheduler, *sequences):
    for sequence in sequences:
        scheduler.add(sequence)
    elapsed = 0.0
    while scheduler.busy:
        elapsed += scheduler.step().duration_s
    return elapsed


def test_a_7b_fp4_model_gives_the_published_rate_at_128_users():
    assert closed_loop("7b-fp4", users=128, seconds=60)[0] == pytest.approx(4650, rel=0.02)


def test_a_72b_fp8_model_gives_the_published_rate_within_the_targets():
    runs = [closed_loop("72b-fp8", users, seconds=200) for users in range(1, 9)]
    assert 125 <= max(rate for rate, ttft_s, pace in runs if ttft_s <= 2 and pace >= 30) <= 160


@pytest.mark.parametrize(("name", "tokens"), [("72b-fp8", 12_700), ("7b-fp4", 69_900)])
def test_the_longest_prompt_that_starts_within_two_seconds(name, tokens):
    assert time_to_drain(scheduler_for(name), Sequence(tokens, 1)) == pytest.approx(2, rel=0.03)


def test_a_long_prefill_is_chunked_and_stalls_the_streams_beside_it():
    scheduler = scheduler_for("72b-fp8", batched_tokens=1000)
    scheduler.add(stream := Sequence(10, 100))
    alone_s = scheduler.step().duration_s
    scheduler.add(long := Sequence(2500, 1))
    steps = [scheduler.step() for _ in range(3)]
    assert [step.advanced for step in steps] == [[stream], [stream], [stream, long]]
    assert steps[0].duration_s > 4 * alone_s


def test_no_more_run_than_the_limit_allows():
    scheduler = scheduler_for("8b", sequences=4)
    for _ in range(8):
        scheduler.add(Sequence(10, 5))
    scheduler.step()
    assert (len(scheduler.running), len(scheduler.waiting)) == (4, 4)


def test_a_cache_hit_is_whole_blocks_short_of_the_last_token_and_saves_their_time():
    scheduler, tokens = scheduler_for("72b-fp8"), list(range(2048))
    cold, warm, salted = (Sequence(2048, 1, block_hashes(tokens, salt)) for salt in (None, None, "other"))
    times = [time_to_drain(scheduler, sequence) for sequence in (cold, warm, salted)]
    assert [each.cached_tokens for each in (cold, warm, salted)] == [0, 2032, 0]
    assert times[1] < times[0] / 5


def test_the_cache_forgets_the_least_recently_used_prefix_from_its_end():
    scheduler = scheduler_for("8b", kv_tokens=160)
    first, second, again = (Sequence(97, 1, block_hashes([word] * 97)) for word in "aba")
    for sequence in (first, second, again):
        time_to_drain(scheduler, sequence)
    assert again.cached_tokens == 48


@pytest.mark.parametrize("seed", range(5))
def test_a_crowded_cache_preempts_yet_finishes_all_and_ends_empty(seed):
    rng, scheduler = random.Random(seed), scheduler_for("8b", kv_tokens=1024, batched_tokens=100)
    live = []
    for _ in range(150):
        prompt = [rng.choice("ab")] * rng.randint(1, 300)
        live.append(Sequence(len(prompt), rng.randint(1, 400), block_hashes(prompt)))
        scheduler.add(live[-1])
        if rng.random() < 0.2:
            scheduler.abort(live.pop(rng.randrange(len(live))))
        for _ in range(rng.randint(0, 20)):
            scheduler.step()
            assert scheduler.cache.free >= 0
    time_to_drain(scheduler)
    assert scheduler.preemptions > 0
    assert all(sequence.generated == sequence.output_tokens for sequence in live)
    assert scheduler.cache.free == scheduler.cache.capacity


def test_a_group_pays_for_its_all_reduces_and_most_in_a_prefill():
    shape, decode, prefill = from_name("70b-fp8"), Work(1, 1), Work(1, 8192)
    alone, ideal, group = Timing(shape), Timing(shape.on_each_of(4)), Timing(shape.on_each_of(4), gpus=4)
    assert ideal.step_s(decode) < group.step_s(decode) < alone.step_s(decode) / 1.5
    # Each GPU sends three quarters of the activations twice, in two all-reduces for each of 80 layers.
    assert group.step_s(prefill) - ideal.step_s(prefill) == pytest.approx(160 * 1.5 * 8192 * 8192 * 2 / 45e9, rel=0.02)


def test_a_sequence_whose_adapter_has_no_slot_is_passed_over():
    scheduler = scheduler_for("8b-fp8", adapters=1)
    for adapter in ("a", "b", "a", ""):
        scheduler.add(Sequence(10, 2, adapter=adapter))
    assert [[it.adapter for it in scheduler.step().admitted] for _ in range(3)] == [["a", "a", ""], [], ["b"]]


def test_stub_processes_on_one_gpu_slow_each_other_only_while_they_are_busy(tmp_path):
    own, neighbour = Neighbours(tmp_path), tmp_path / "1"
    neighbour.touch()
    for busy_until, expected_s in ((time.time() + 600, 2), (0, 1)):
        os.utime(neighbour, (0, busy_until))
        assert own.take_turn(1) == expected_s
