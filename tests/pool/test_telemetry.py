import pytest

from pool.config import otel
from pool.errors import UsageError
from pool.telemetry.traffic import HISTORY_S, WINDOW_S, Traffic, p99
from router.protocol import Outcome, Record


def test_the_p99_is_of_recent_requests_and_refusals_stand_beside_it():
    traffic = Traffic()
    traffic.count([Record("old", Outcome.COMPLETED, "m", "GPU-1", ttft_s=50)], lost=0, now=0)
    served = [Record(str(index), Outcome.COMPLETED, "m", "GPU-1", ttft_s=index / 100) for index in range(1, 101)]
    others = [
        Record("a", Outcome.REFUSED, "m"),
        Record("b", Outcome.REFUSED, "m", "GPU-1"),
        Record("c", Outcome.INVALID),
        Record("d", Outcome.LIMITED, "m"),
        Record("e", Outcome.COMPLETED, "other", "GPU-2", fell_back_from="m"),
        Record("f", Outcome.COMPLETED, "other", "GPU-2", fell_back_from="m", stayed_on_fallback=True),
    ]
    traffic.count(served + others, lost=0, now=HISTORY_S)
    model = traffic.models["m"]
    assert (model.total().admitted, model.total().refused, p99(model.recent(HISTORY_S + 1).ttfts)) == (101, 3, 0.99)
    assert [span.admitted for span in model.history(HISTORY_S + 10)[-3:]] == [0, 100, 0]
    assert p99(model.recent(HISTORY_S + WINDOW_S).ttfts) is None


@pytest.mark.parametrize(
    ("env", "endpoint", "share"),
    [
        ({}, None, None),
        ({"EXPORTER_OTLP_ENDPOINT": "http://c.test/"}, "http://c.test/v1/traces", 1),
        ({"EXPORTER_OTLP_ENDPOINT": "http://c.test", "TRACES_EXPORTER": "none"}, None, None),
        ({"EXPORTER_OTLP_ENDPOINT": "http://c.test", "SDK_DISABLED": "TRUE"}, None, None),
        ({"EXPORTER_OTLP_METRICS_ENDPOINT": "http://c.test"}, None, None),
        ({"TRACES_EXPORTER": "otlp", "EXPORTER_OTLP_PROTOCOL": "grpc"}, "http://localhost:4317", 1),
        (
            {"EXPORTER_OTLP_TRACES_ENDPOINT": "x", "TRACES_SAMPLER": "traceidratio", "TRACES_SAMPLER_ARG": ".1"},
            "x",
            0.1,
        ),
    ],
)
def test_the_standard_variables_decide_where_traces_go(monkeypatch, env, endpoint, share):
    monkeypatch.setattr("os.environ", {f"OTEL_{name}": value for name, value in env.items()})
    assert (otel.traces_endpoint(), otel.sampled_share()) == (endpoint, share)


@pytest.mark.parametrize(
    "wrong",
    [
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"},
        {"OTEL_TRACES_SAMPLER_ARG": "10%"},
        {"OTEL_TRACES_SAMPLER": "always-off"},
    ],
)
def test_a_wrong_variable_is_named(monkeypatch, wrong):
    monkeypatch.setattr("os.environ", {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_TRACES_SAMPLER": "traceidratio"} | wrong)
    with pytest.raises(UsageError, match=next(iter(wrong))):
        otel.sampled_share()
