"""The measurements taken from a run. Each public function is one job for a worker process."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from scenarios import Run, engine_of

from pool.bench.results import SampleStatus, Summary, summarize
from pool.bench.simulation import block_hashes
from pool.engines.stub.cache import BLOCK_TOKENS, KvCache, blocks_for
from pool.engines.stub.scheduler import Sequence
from router.protocol import Sla

SLA = Sla()


def outcome(run: Run, folder: Path) -> tuple[Summary, float]:
    """Returns the run's summary, and the share of short prompts that were served as flex.

    A prompt is short if an idle replica starts it within 70% of the TTFT target.
    """
    samples = run.samples(folder)
    short = [each for each in samples if each.request.prompt_tokens <= _longest_prompt(run.scenario, run.engine, 1.4)]
    return summarize("", samples, SLA, *run.window), sum(each.flex for each in short) / len(short)


def baseline(run: Run, folder: Path, tuning: tuple) -> Summary:
    rule, *settings = tuning
    return summarize("", run.samples(folder, rule(*settings)), SLA, *run.window)


def flex(run: Run, folder: Path) -> tuple[Summary, float, float]:
    """Returns the summary, the share of long prompts that start within 60 s, and the share of goodput that remains."""
    samples, alone = run.samples(folder), replace(run, extras=False).samples(folder)
    long = [each for each in samples if each.request.prompt_tokens == 30_000]
    started = sum(each.status is SampleStatus.SERVED and each.ttft_s <= 60 for each in long) / max(len(long), 1)
    ours, before = (summarize("", each, SLA, *run.window) for each in (samples, alone))
    kept = min(ours.good_requests_per_s / before.good_requests_per_s, ours.good_tokens_per_s / before.good_tokens_per_s)
    return ours, started, kept


def cache_hits(run: Run, folder: Path) -> tuple[float, float]:
    """Returns the cache hit rate, and the rate that one cache as large as all the replicas' would have had."""
    served = [each for each in run.samples(folder) if each.status is SampleStatus.SERVED]
    pooled, hits = KvCache(run.replicas * engine_of(run.scenario).limits.kv_tokens), 0
    for request in (each.request for each in served):
        hashes, blocks = block_hashes(request, BLOCK_TOKENS), blocks_for(request.prompt_tokens + request.output_tokens)
        found = pooled.hits(hashes)
        hits += min(found, (request.prompt_tokens - 1) // BLOCK_TOKENS) * BLOCK_TOKENS
        pooled.share(hashes[:found])
        pooled.take(blocks - found)
        pooled.publish(hashes[found:])
        pooled.release(hashes, blocks - len(hashes))
    tokens = sum(each.prompt_tokens for each in served)
    return sum(each.cached_tokens for each in served) / tokens, hits / tokens


@cache
def _longest_prompt(scenario: str, kind: str, seconds: float) -> int:
    def starts_in_time(tokens: int) -> bool:
        engine, took_s = engine_of(scenario, kind), 0.0
        engine.scheduler.add(Sequence(tokens, 1))
        while engine.scheduler.busy:
            took_s += engine.scheduler.step().duration_s * engine.slowdown(0)
        return took_s <= seconds

    return next(tokens for tokens in range(100, 10**6, 100) if not starts_in_time(tokens + 100))
