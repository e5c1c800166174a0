import pytest

from pool.bench import traces, workload
from pool.bench.workload import RequestSpec
from pool.errors import UsageError

CSV = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:48.0000000,396,109\n"
)
LINE = '{"timestamp": %d, "input_length": 600, "output_length": 5, "hash_ids": [0, %d]}\n'


def load(tmp_path, data):
    (tmp_path / "trace").write_bytes(data if isinstance(data, bytes) else data.encode())
    return traces.load(tmp_path / "trace")


@pytest.mark.parametrize(
    "saved",
    [
        CSV,
        CSV.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        "My trace\n;;\n" + CSV.replace(",", ";").lower().replace("-16 ", "-16T"),
        'generated_tokens, "Context Tokens", Timestamp\n109, "396", 11.5\n44.0, 3.74E+02, 10\n',
    ],
    ids=["plain", "BOM and CRLF", "UTF-16 and tabs", "title and semicolons", "reordered"],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert load(tmp_path, saved) == [RequestSpec(374, 44, 0), RequestSpec(396, 109, 1.5)]


def test_requests_of_one_clock_tick_are_spread_and_each_lap_has_new_prefixes(tmp_path):
    trace = load(tmp_path, LINE % (0, 1) + LINE % (0, 2) + LINE % (3000, 3))
    assert [(request.at, request.parts) for request in trace] == [(0, (0, 1)), (1.5, (0, 2)), (3, (0, 3))]
    requests = workload.replayed(trace, rate=3)
    first, second = ([next(requests) for _ in trace] for _ in range(2))
    assert second[0].at == pytest.approx(1)
    assert second[0].parts[0] == second[1].parts[0] != first[0].parts[0]


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        ("", "no header"),
        (CSV.partition("\n")[0], "no requests"),
        (CSV.replace("374", "1.374"), "line 2: '1.374' is not a count"),
        (CSV.replace("2023-11-16 18:15:48", "11/16/2023 18:15:48"), "line 3: .* is not a time"),
        (CSV.replace(",109", ""), "line 3: it has 2"),
        (LINE % (0, 1) + '{"timestamp": 1}', "line 2: .*input_length"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, saved, said):
    with pytest.raises(UsageError, match=said):
        load(tmp_path, saved)
