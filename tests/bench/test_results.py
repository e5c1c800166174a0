import pytest

from pool.bench.results import Sample, SampleStatus, summarize
from pool.bench.workload import RequestSpec
from router.protocol import Sla


def served(ttft_s, decode_s, sent_at=1, flex=False):
    return Sample(
        RequestSpec(100, 31),
        sent_at,
        SampleStatus.SERVED,
        flex,
        ttft_s,
        sent_at + (ttft_s or 0) + decode_s,
        100,
        50,
        31,
    )


def test_only_standard_requests_that_keep_both_targets_are_good():
    good, late, slow, flex, warming = (
        served(2, 2),
        served(2.1, 1),
        served(1, 2.1),
        served(9, 1, flex=True),
        served(7, 1, 0),
    )
    refused, failed = Sample(RequestSpec(900, 1), 2, SampleStatus.REFUSED), Sample(RequestSpec(100, 1), 2, error="502")
    summary = summarize("", [good, late, slow, flex, warming, refused, failed], Sla(), 1, 21)
    assert (summary.sent, summary.served, summary.refused, summary.failed, summary.flex) == (6, 4, 1, 1, 1)
    assert (summary.ttft_s.p99, summary.ttft_p99_all_s, summary.promise_kept) == (2.1, 9, False)
    assert (summary.on_pace, summary.good_tokens_per_s) == pytest.approx((2 / 3, 131 / 20))
    assert [(band.up_to_prompt_tokens, band.refused) for band in summary.refusals_by_length] == [(100, 0), (900, 1)]
    assert summary.errors == {"502": 1}


def test_an_answer_with_no_known_first_token_is_judged_on_its_whole_time():
    assert [served(None, seconds).is_good(Sla()) for seconds in (4, 4.1)] == [True, False]


def test_refusing_everything_does_not_meet_the_sla():
    assert not summarize("", [Sample(RequestSpec(1, 1), 1, SampleStatus.REFUSED)], Sla(), 0, 2).promise_kept


@pytest.mark.parametrize(
    ("failure", "figures"),
    [
        ({"ended_at": 301}, (300, 0.5, False)),
        ({"ended_at": 1.5, "ttft_s": 0.2}, (1, 0.5, False)),
        ({"ended_at": 1.5}, (1, 1, True)),
        ({"ended_at": 301, "request": RequestSpec(1, 1, flex=True)}, (1, 1, True)),
    ],
)
def test_a_standard_request_that_fails_after_its_target_or_its_first_token_is_a_miss(failure, figures):
    failed = Sample(**{"request": RequestSpec(1, 1), "sent_at": 1} | failure)
    summary = summarize("", [served(1, 1), failed], Sla(), 0, 2)
    assert (summary.ttft_s.p99, summary.on_pace, summary.promise_kept) == figures
