"""A small model of vLLM's scheduler. Each step returns its duration, so it can run in real or virtual time.

Prefill and decode share one token budget. Running sequences use it first, in order of admission. Waiting sequences get
the rest if their whole prompt fits the cache. When the cache is full, the newest sequence is preempted. A sequence
whose prefix is in an offload tier reserves its blocks and waits until the prefix is loaded. A sequence whose
LoRA adapter finds no slot is passed over.
"""

from collections import deque
from dataclasses import dataclass, field

from pool.engines.stub.cache import BLOCK_TOKENS, KvCache, blocks_for
from pool.engines.stub.tiers import TieredCache
from pool.engines.stub.timing import STEP_S, Timing, Work
from router.protocol import KvTier


@dataclass(eq=False)
class Sequence:
    prompt_tokens: int
    output_tokens: int  # how many tokens it will generate; an embedding counts as one
    hashes: list[int] = field(default_factory=list)  # block hashes of prompt and output; empty disables caching
    adapter: str = ""
    generated: int = 0
    cached_tokens: int | None = None  # set when the sequence is first scheduled
    computed: int = 0
    blocks: int = 0
    shared_blocks: int = 0

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.generated

    @property
    def finished(self) -> bool:
        return self.generated >= self.output_tokens


@dataclass(frozen=True)
class Step:
    duration_s: float
    admitted: list[Sequence]
    advanced: list[Sequence]  # the sequences that generate a token in this step


@dataclass(frozen=True)
class Limits:
    kv_tokens: int
    batched_tokens: int = 8192
    sequences: int = 256
    tiers: tuple[KvTier, ...] = ()
    adapters: int = 0


class Scheduler:
    def __init__(self, timing: Timing, limits: Limits) -> None:
        self.cache = KvCache(limits.kv_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = self.passed_over = 0
        self._tiers = TieredCache(limits.tiers)
        self._loading: dict[Sequence, float] = {}  # when each sequence's load from an offload tier ends
        self._elapsed_s = 0.0  # the total duration of all steps
        self._timing = timing
        self._limits = limits

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self._loading)

    def add(self, sequence: Sequence) -> None:
        if blocks_for(sequence.prompt_tokens + sequence.output_tokens - 1) > self.cache.capacity:
            raise ValueError(f"the sequence can never fit a cache of {self._limits.kv_tokens} tokens")
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        if self._loading.pop(sequence, None) is not None:
            self.running.append(sequence)
        if sequence in self.running:
            self._evict(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def step(self) -> Step:
        work, preemptions = Work(), self.preemptions
        admitted: list[Sequence] = []
        advanced: list[Sequence] = []
        budget, shape = self._limits.batched_tokens, self._timing.shape
        decoded, context, window = 0, 0, shape.window
        if self._loading:
            self._end_loads()
        for sequence in self.running:  # preemption removes sequences from the end of this list during the loop
            computed = sequence.computed
            if work.tokens >= budget:
                break
            # A fast path for the commonest case in a simulation: a decode that neither starts nor fills a block.
            decodes = computed + 1 == sequence.prompt_tokens + sequence.generated
            if decodes and 0 < computed % BLOCK_TOKENS < BLOCK_TOKENS - 1 and computed >= window:
                sequence.computed += 1
                sequence.generated += 1
                work.tokens += 1
                decoded += 1
                context += computed
                advanced.append(sequence)
            elif self._make_room(sequence):
                self._compute(sequence, work, advanced)
        work.sequences += decoded
        work.streams += decoded
        work.context_tokens += context
        work.kv_bytes_read += decoded * shape.kv_bytes(window) + (context - decoded * window) * shape.kv_bytes_per_token
        while self.preemptions == preemptions and work.tokens < self._limits.batched_tokens and self._admit_next():
            admitted.append(sequence := self.running[-1])
            if not self._start_load(sequence):
                self._compute(sequence, work, advanced)
        work.adapters = len(self._adapters()) if self._limits.adapters else 0
        for sequence in advanced:
            if sequence.generated >= sequence.output_tokens:
                self._evict(sequence)
        duration_s = STEP_S if self._loading and not work.tokens else self._timing.step_s(work)
        self._elapsed_s += duration_s
        return Step(duration_s, admitted, advanced)

    def _start_load(self, sequence: Sequence) -> bool:
        if not self._limits.tiers:
            return False
        reusable = sequence.hashes[: (sequence.length - 1) // BLOCK_TOKENS]
        blocks, ends_at = self._tiers.load(reusable, sequence.shared_blocks, self._elapsed_s)
        if blocks <= sequence.shared_blocks:
            return False
        sequence.computed = blocks * BLOCK_TOKENS
        if not sequence.generated:
            sequence.cached_tokens = sequence.computed
        self._loading[self.running.pop()] = ends_at
        return True

    def _end_loads(self) -> None:
        for sequence in [each for each, ends_at in self._loading.items() if ends_at <= self._elapsed_s]:
            del self._loading[sequence]
            self.running.append(sequence)

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) + len(self._loading) >= self._limits.sequences:
            return False
        if not (sequence := self._next_with_slot() if self._limits.adapters else self.waiting[0]):
            return False
        reusable = sequence.hashes[: (sequence.length - 1) // BLOCK_TOKENS]  # the last token is always computed
        hits = reusable[: self.cache.hits(reusable)]
        blocks = blocks_for(sequence.length)
        if blocks - self.cache.in_use(hits) > self.cache.free:
            return False
        self.cache.share(hits)
        self.cache.take(blocks - len(hits))
        sequence.blocks, sequence.shared_blocks, sequence.computed = blocks, len(hits), len(hits) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _adapters(self) -> set[str]:
        return {sequence.adapter for sequence in self.running} - {""}

    def _next_with_slot(self) -> Sequence | None:
        running = self._adapters()
        for sequence in self.waiting:
            if not sequence.adapter or sequence.adapter in running or len(running) < self._limits.adapters:
                return sequence
            self.passed_over += 1
        return None

    def _make_room(self, sequence: Sequence) -> bool:
        if sequence.length > sequence.blocks * BLOCK_TOKENS:
            while not self.cache.free:
                newest = self.running[-1]
                self._evict(newest)
                self.waiting.appendleft(newest)
                self.preemptions += 1
                if newest is sequence:
                    return False
            self.cache.take(1)
            sequence.blocks += 1
        return True

    def _compute(self, sequence: Sequence, work: Work, advanced: list[Sequence]) -> None:
        tokens = min(sequence.length - sequence.computed, self._limits.batched_tokens - work.tokens)
        work.sequences += 1
        work.tokens += tokens
        work.kv_bytes_read += self._timing.shape.kv_bytes(sequence.computed)
        if tokens > 1:
            work.attended_pairs += tokens * (sequence.computed + tokens // 2)
        elif sequence.generated:
            work.streams += 1
            work.context_tokens += sequence.computed
        sequence.computed += tokens
        if full := sequence.hashes[sequence.shared_blocks : sequence.computed // BLOCK_TOKENS]:
            self.cache.publish(full)
            sequence.shared_blocks += len(full)
        if sequence.computed == sequence.length:
            work.prompts += not sequence.generated
            if not sequence.generated and self._limits.tiers:  # vLLM offloads prompts but not answers
                self._tiers.store(sequence.hashes[: sequence.prompt_tokens // BLOCK_TOKENS])
            sequence.generated += 1
            advanced.append(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence.hashes[: sequence.shared_blocks], sequence.blocks - sequence.shared_blocks)
