"""Every tuned constant of admission, with its reason. docs/admission-study.md says on what they were chosen.

Limits that only bound memory or the cost of a decision stand beside the structures that they bound.
"""

# Timing of the controller

TICK_S = 0.04  # about one engine step, so a waiting request loses little time
REST_S = 0.1  # the time between ticks that do any work, while no request is waiting
FIT_S = 0.25  # the time between refits of the cost model
FORECAST_S = 1.0  # the time between fresh sums of a replica's future context and of its holds

# Failing and slow replicas

FAILURES_TO_OPEN = 3  # in a row; each has cost its request only a retry
FIRST_OPEN_S = 2.0  # a circuit's first wait, and the least time between its trial requests
LONGEST_OPEN_S = 16.0  # so that a replica has its traffic back soon after it recovers
MOVING_SLOWDOWN = 2.0  # streams leave a replica that is this much slower than the fastest, as a move costs a prefill
MOVES_AT_ONCE = 4  # in each second; their room is checked before any of them takes it

# The rule

TTFT_SHARE = 0.94  # the share of the TTFT target that admission uses; the rest is for delivery to the client
MARGIN = (1.15, 2.0)  # the bounds of the learned margin on TTFT forecasts
IDLE_MARGIN = 1.25  # the largest margin when nothing else runs, as little can then go wrong
LATE_SHARE = 0.015  # the share of first tokens that may come later than the margin allows; few of these miss the target
ALLOWANCE = (0.3, 0.98)  # the bounds of the learned share of a stream's grace that prefills may use up
TPOT_MISS_SHARE = 0.004  # the share of missed TPOT targets at which that allowance holds steady
STEPS_AHEAD = 2  # vLLM schedules one step ahead, so a new prompt or a cut takes effect after two steps
BACKLOG_SHARE = 0.25  # with a backlog over this share of the TTFT target, a request waits in the router
UNSEEN_MARGIN = 1.1  # the end of an unstreamed prefill is never confirmed, so errors could add up to a hidden backlog
HEALTHY_SLOWDOWN = 1.2  # a replica that is slower than this, compared with the fastest, gets no benefit of being idle
KV_FILL = 0.9  # answers outgrow their forecasts, and a full cache makes the engine preempt streams
LEAST_SPARE_SHARE = 1 / 6  # of a step, when pricing work on a model whose empty step nearly takes the TPOT target
MOST_RESERVED = 0.7  # of the allowance; a reserve that a new stream could not absorb would idle the replica

# Routing

OPEN_REQUEST_S = 0.01  # the score of each open request, which spreads streams over the replicas
HELD_REPLICA_S = 1.0  # the score of a fully held replica, which spreads conversations and keeps other traffic off them
# A prefill that a cache hit would have avoided stalls every stream, so it weighs this much more than waiting. The
# weight is divided by the prefix's use count, because a second copy of a popular prefix soon pays for itself.
AFFINITY = 16.0
PREFIX_WAIT_SHARE = 0.5  # the share of its queue time that a request waits for the replica that holds its prefix
WORTH_WAITING_S = 0.05  # the least prefill time that such a wait must save
PRIVATE_USES = 2  # a prefix with more uses is popular, and no request waits for it
PROMPT_CACHE_SHARE = 0.85  # the share of the KV cache that holds prompts; answers take the rest

# Adapters and shared GPUs

ADAPTER_SLOT_FILL = 0.75  # of a replica's slots; the rest are left to adapters that run on no other replica
ADAPTER_TURN_S = 5.0  # a busy adapter is drained once others have lacked a slot for this long; about one answer
NEIGHBOUR_MEMORY_S = 10.0  # the time over which a neighbour's work fades, so that a pause in a flood does not count

# Conversations

LIVE_S = 600.0  # a turn is protected for this long after the last answer, because a tool call can take so long
ASIDE_SHARE = 0.5  # a request with only the id, and under this share of the context, is no part of the main thread
OVERDRAFT = 2.0  # a key may hold this many times its share, which is what it has when an equal key joins it
LIKELY_RETURN = 0.2  # nothing is held for a caller whose conversations go on less often
HABIT_MEMORY = 0.99  # a caller's habit reflects about its last hundred turns
HOLD_MARGIN = 1.2  # room is held for this many times the caller's longest recent pause
LONGEST_HOLD_S = 120.0  # few turns come later, and holding for them would idle the replica after every run's end
HORIZON_TURNS = 10  # a context is budgeted at the size that it will have at this turn
TYPICAL_SPARE = 0.35  # on a fully held replica, a typical step leaves this share of its spare time unused
HOLD_DEVIATIONS = 1.6  # the standard deviations of step time that are held on top of the mean
HOLD_GRACE_S = 0.5  # the part of each answer's grace that holds count on, which matters most for short answers
HEADROOM_SHARE = 0.7  # in a shortage, a newcomer needs room for this share of the live conversations at its own size
PEAK_FILL = 2.0  # a brief peak of new conversations may overbook a replica's time by this factor
SHORTAGE_FILL = 0.93  # the same in a lasting shortage, when freed room is refilled at once and no quiet time follows
LASTING_SHORTAGE = 2.0  # a shortage is full once this many new conversations lacked room for each that had it,
SHORTAGE_MEMORY_S = 300.0  # within about this time, which is half of a typical run
NO_HOME_RETRY = 0.75  # a conversation that finds no room may retry after this share of the time that a hold lasts
EMPTY_HOME_S = 40.0  # an empty replica is a better home than a fully held one, by this much prefill time
NEGLIGIBLE_SHARE = 0.2  # of a replica; other keys that ask for less fit between a key's conversations
HOLD_SLOT_FILL = 0.7  # the mean share of stream slots that conversations may use, which leaves room for their peaks
UNPACED_STEPS = 3  # with no TPOT target, conversations may make a step this many times as long as an empty step
PRIOR_PAUSE_S, PRIOR_LONGEST_PAUSE_S = 10.0, 30.0  # for a new caller; these are typical of an agent's tool calls
PRIOR_TURN_TOKENS = 400.0  # of an answer
PRIOR_TURNS = 10.0  # these priors weigh as much as this many turns, because a run's first few turns are unusually small
PRIOR_GROWTH_SHARE, MOST_PRIOR_GROWTH = 0.12, 3000.0  # a new caller's prompts grow by this share, up to these tokens

# Long prompts

SHORTEST_SLICE_S = 0.2  # the engine reads the whole prompt again for each slice, so a shorter slice is mostly waste
LONG_PATIENCE_SHARE = 0.5  # a long prompt should start within this share of flex_wait_s,
LONG_PATIENCE_PREFILLS = 3.0  # or this many times its prefill if that is more
PRESSED_LEAD_S = 12.0  # it stops giving way to the pace with this much to spare, for the short turns that go first

# Queues and fair shares

BURST_S = 15.0  # a queue that stays occupied for longer is in overload, and waiting in it would only delay everyone
OVERLOAD_WAIT_SHARE = 0.15  # in overload, a request waits only this share of the TTFT target
FLEX_SHARE = 0.23  # of the time; a little under the documented quarter, because the last request may overdraw it
FLEX_CROWDED_SHARE = 0.05  # the same while standard requests are waiting
FLEX_SAVED_S = 15.0  # the most unused flex time that accumulates for each replica; enough for one very long prompt
FLEX_FILL = 0.9  # of a replica's slots, cache and step time, so that a standard request finds some left
STANDARD_GONE_S = 30.0  # after this long with no standard request, flex may use all the time
CLAIM_AFTER_S = 1.0  # a flex request that has found no room in this time may claim a replica
SHARE_MEMORY_S = 30.0  # the time over which a caller's work fades; a few answers long, so shares are steady
GROWTH_MARGIN = 1.5  # a key under its share may grow by this factor before another key's holds are in its way
KEEPS_PLACE_S = 2.0  # a refused caller keeps its place for this long, as if it were still waiting
RESERVE_MARGIN = 1.5  # the reserve for callers under their share is this many times their longest recent prefill,
RESERVE_MEMORY_S = 120.0  # and fades over this time
MONOPOLY_STREAMS = 8  # a request with more answers than this, and most of its replica's, is not protected from others

# Batches

PACKING_S = 1.0  # the score added from each replica to the next; it outweighs their loads, but not a cached context
PACKED_HOLDS = 0.7  # of a replica; conversations that are packed more tightly begin to fall off pace
LINE_BACKLOG_S = 0.2  # enough prefill to keep an engine at work between ticks, and little for a live prompt to wait for
LINE_PAUSE_S = 0.5  # no line starts for this long where a live request found no room, so that the backlog runs out
CLEAR_AFTER_SHARE = 0.1  # of the TTFT target; shorter waits are usual near capacity, and not worth a replica's lines
LIVE_CREDIT = 0.7  # of the allowance; slow steps may use the rest, and most live prompts still find room
LEAST_CREDIT = 0.15  # the same while another replica is vacant; enough for a tick and the steps until an abort
LINE_KV_FILL = 0.9  # lines are admitted up to this share of the KV cache,
HELD_KV_FILL = 0.7  # or this share beside conversations, which grow and are joined by others,
PREEMPTING_KV_FILL = 0.95  # and preempted above this share, before the engine preempts its newest stream, a live one
# The error in the token count of a longer line is seconds of prefill, which a live prompt would wait behind unawares.
LONG_LINE_TOKENS, LONG_LINE_MARGIN = 8192, 1.35
UNTIMED_LINES = 32  # with no SLA, a replica takes this many whatever the forecasts, which may be far too high
UNKNOWN_STEP_TOKENS = 8192  # vLLM's usual token budget of a step

# Observing a replica

SENTINELS = 2  # how many streams are watched; a single one may go quiet while the engine buffers a tool call
BUFFERED_S, BUFFERED_STEPS = 0.6, 8  # a sentinel that is silent for both is taken to be buffered
WITHHELD_S = 0.3  # a first token that is this late, while the engine does other work, is not a backlog
OVERDUE_SHARE = 0.2  # a first token that is late by this share of the TTFT target may have waited for a slot
MIN_CROWD = 4  # with fewer streams running, a late answer is not blamed on a stream limit
FIRST_SLOTS = 128.0  # the streams that an unknown engine gets at first; half of the usual limit of an engine
UNSEEN_SLOT_GROWTH = 0.15  # for each unstreamed answer; the limit then overshoots by no more than this share
SLOT_RETRY_STARTS = 100  # one stream over an inferred limit is tried after this many starts, as a failed try is a miss
PACE_RETRY_ROUNDS = 4  # the same for a limit set by slow steps, in rounds of answers, as a failed try slows them all
SENTINEL_MIN_STREAMS = 4  # with fewer streams, estimating the progress is accurate enough
SENTINEL_RETRY_S = 1.0  # the least time between sentinel probes, in case the engine rejects them
RECHECK_S = 3.0  # the time between probes of an idle, slow replica
LIMIT_CHECK_S = 10.0  # the least time between probes of the limit on prompt length
WINDOW_S = 0.5  # an engine may send several steps' tokens at once, which would distort a shorter timing
SHORTEST_WINDOW_S = 0.05  # the same while nothing is known yet; a quick model's calibration has no longer timings
SPEED_MEMORY_S = 3.0  # the busy time over which old timings fade out of a replica's slowdown
TYPICAL_WEIGHT = 50.0  # the weight of the prior that the slowdown is 1; about a fifth of one window's weight
OUTLIER_RATIO = 2.5  # a timing this many times its forecast counts only if the next does too

# Learning

# A timing's error has three parts: a share of the whole time, a larger share of its prefill (whose token count is only
# an estimate), and a fixed error of the clock.
NOISE, PREFILL_NOISE, NOISE_S = 0.04, 0.15, 0.01
TRUSTED_AFTER_TOKENS = 1024  # prefill tokens that must be timed before the cost model is trusted
PRIOR_LENGTH, PRIOR_MEAN_LENGTH = 4096.0, 256.0  # of answers; the first is long, so that a cold start is cautious
LENGTH_MEMORY = 0.995  # lengths reflect about the last two hundred answers
AS_QUICK = 1.15  # a request that takes no more than this many times as long as a lone one has not queued
NOTICED_LATENCY_SHARE = 0.05  # of the TTFT target; a smaller latency barely distorts the learned costs
MIN_TIMED_TOKENS = 8  # a shorter answer says nothing reliable about TPOT
MIN_ESTIMATED_TOKENS = 64  # the same for an answer whose first-token time is only estimated
OVERRUN = 1.3  # a prefill that takes this many times its forecast corrects the costs, even if it was not streamed
MIN_CHECKED_HIT = 512  # tokens; the engine's own block size blurs a smaller cache hit
MIN_INFORMATIVE_TOKENS = 200  # a shorter prompt is mostly chat template, and says little about its caller's text
LEAST_PLAUSIBLE = 0.4  # a caller's prompt with under this share of the usual tokens is padded, and is not learned from

# KV tiers

TIER_NOTICED_S = 0.05  # a shorter load is within the error of a TTFT forecast
TIER_TIMED_S = 0.2  # a shorter load says little about its tier's speed
# A tier's bandwidth is shared across the host, so its forecast rises quickly after a late load and falls slowly.
TIER_RISE, TIER_FALL, TIER_MOST_CHANGE = 0.7, 0.1, 3.0
# A load that takes under half its forecast probably came from a faster tier, so it counts as 0.7 of its forecast.
TIER_NO_LOAD_BELOW, TIER_NO_LOAD_RATIO = 0.5, 0.7
