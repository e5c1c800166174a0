"""Admission control: decides whether a request may start, and on which replica. It does no I/O and reads no clock.

Start with rule.py and controller.py. The tuned constants are in tuning.py. The terms that this package uses:

- TTFT: time to first token. TPOT: time per output token. The SLA sets a target for each.
  The docs call the TPOT target the pace, and give it as its inverse, `tokens_per_s`.
- Standard and flex: the two tiers. Only standard requests are covered by the SLA; flex requests wait for room.
- Stream: one answer that an engine is decoding. Step: one engine iteration, which advances all of its streams.
- Grace: the time (GRACE_S) by which a whole answer may fall behind the TPOT target and still meet the SLA.
- Room: the longest prefill, in seconds, that a replica can take now without breaking the SLA.
- Hold: the time and KV cache that a replica keeps for the coming turns of one conversation.
- Home: a replica that has, or could take, a conversation's hold.
- Lane: one of the queues in which requests wait.
- Owed: said of a request that was admitted and then lost its replica.
- Slice: a part of a long prompt's prefill, which the router cuts off when the replica is needed.
- Slowdown: a replica's measured time divided by the time that the cost model predicts.
- Sentinel: a stream whose chunks the router counts to follow a replica's steps. It is usually a caller's stream. If no
  caller streams, the router sends a sentinel probe, which the docs call a sentinel stream.
- Line: one request of a batch. It uses only what live traffic leaves, and is preempted when it is in the way.
- Vacant: said of a replica that runs no live request, so that live traffic can have all of it at once.
- Probe: a request that the router itself sends to measure a replica.
"""
