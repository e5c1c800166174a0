"""The input file, as people really save it and as they get it wrong."""

import codecs
import gzip
import json
import random
from itertools import groupby

import pytest

from router import errors
from router.batches import validation
from router.dialects.requests import BY_PATH
from tests.batches.conftest import CHAT, jsonl, line

CLEAN = jsonl([line("a", "Grüße"), line("b"), line("c")])


def context_of(name):
    if name not in ("m", "other"):
        raise errors.model_not_found(name, ["m"])
    return 1000


@pytest.fixture
def read(tmp_path):
    def read(data, url=CHAT):
        (path := tmp_path / "input").write_bytes(data)
        (found := validation.Validation(BY_PATH[url], context_of)).read(path)
        found.bodies = {it.custom_id: json.loads(data[it.offset : it.offset + it.size]) for it in found.lines}
        return found

    return read


def without(fields, name):
    return {key: value for key, value in fields.items() if key != name}


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n \r\n" + CLEAN.replace(b"\n", b" \n\n") + b"\t\n",
        CLEAN.rstrip(),
        codecs.BOM_UTF8 + b"\r\n" + CLEAN.replace(b"\n", b"\r\n" + codecs.BOM_UTF8),
        CLEAN.replace(b'"POST"', b'"post"').replace(b"/v1/chat/completions", b"/V1/chat/completions/"),
    ],
)
def test_a_file_reads_like_a_clean_one_however_it_was_saved(read, saved):
    assert (read(saved).mistakes, read(saved).bodies) == ([], read(CLEAN).bodies) and len(read(CLEAN).bodies) == 3


@pytest.mark.parametrize(
    ("bad", "code", "param"),
    [
        (b'{"custom_id": "x", ', "invalid_json_line", None),
        (b'"text"', "invalid_json_line", None),
        (b'{"a":' * 100_000, "invalid_json_line", None),
        ('{"custom_id": "é"}'.encode("cp1252"), "invalid_json_line", None),
        *((without(line("x"), name), "missing_required_parameter", name) for name in line("x")),
        (line("x") | {"body": {"messages": []}}, "invalid_request", "body.model"),
        (line("x") | {"body": {"model": "m"}}, "invalid_request", "body.messages"),
        (line("x") | {"body": []}, "invalid_request", "body"),
        (line("x") | {"custom_id": 7}, "invalid_request", "custom_id"),
        (line("x" * 513), "invalid_request", "custom_id"),
        (line("x") | {"method": "GET"}, "invalid_method", "method"),
        (line("x", url="/v1/embeddings"), "invalid_url", "url"),
        (line("x", stream=True), "streaming_unsupported", "body.stream"),
        (line("x", model="nope"), "model_not_found", "body.model"),
        (line("x", model="other"), "mismatched_model", "body.model"),
        (line("a"), "duplicate_custom_id", "custom_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_gets_its_code_and_its_number_as_an_editor_shows_it(read, bad, code, param):
    found = read(CLEAN + b"\n" + (bad + b"\n" if isinstance(bad, bytes) else jsonl([bad])) + jsonl([line("z")]))
    assert [(it.code, it.line, it.param) for it in found.mistakes] == [(code, 5, param)]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (gzip.compress(CLEAN, mtime=0), "compressed"),
        (json.dumps([line("a")], indent=2).encode(), "JSON array"),
        (json.dumps(line("a"), indent=2).encode(), "spans several lines"),
        (CLEAN.replace(b"\n", b"\r"), "CR alone"),
        (codecs.BOM_UTF8 + b"\n\n", "no request"),
        (b'{"custom_id": "\\ud83d"}', "middle of an emoji"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_in_another_form_is_told_the_cause(read, saved, cause):
    assert cause in read(saved).mistakes[0].message


def test_each_limit_ends_the_reading(read, monkeypatch):
    assert len(read(b"x\n" * 1000).mistakes) == validation.MAX_MISTAKES
    monkeypatch.setattr(validation, "MAX_LINES", 3)
    assert read(CLEAN).mistakes == []
    assert [(it.code, it.line) for it in read(CLEAN + jsonl(map(line, "de"))).mistakes] == [("too_many_requests", 4)]
    monkeypatch.setattr(validation, "LAST_LINE", 30)
    assert [(it.code, it.line) for it in read(b"\n" * 1000).mistakes] == [("too_many_requests", 31)]
    monkeypatch.setattr(validation, "MAX_BODY_BYTES", 200)
    assert [it.code for it in read(jsonl([line("a", "x" * 1000)])).mistakes] == ["request_too_large"]


def test_each_line_knows_the_most_that_it_can_generate(read):
    lines = [line("a"), line("b", max_completion_tokens=7, n=2), line("c", max_tokens=10**8)]
    assert {it.custom_id: it.most_output_tokens for it in read(jsonl(lines)).lines} == {"a": 1000, "b": 14, "c": 1000}
    spaced = jsonl([line("d", ["x", "y", "z"], url := "/v1/completions", max_tokens=7)]).replace(b",", b" ,")
    assert read(spaced, url).lines[0].most_output_tokens == 21


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "https://a.example/b"}]}]},
    ],
)
def test_a_short_line_may_fill_the_context_with_stored_items_or_media(read, fields):
    lines = [line("plain", url=(url := "/v1/responses")), line("grows", url=url, **fields)]
    most = {it.custom_id: it.most_prompt_tokens for it in read(jsonl(lines), url).lines}
    assert most["plain"] < 30 and most["grows"] == 1000


def test_lines_that_share_a_prefix_run_together_also_behind_a_prefix_that_all_share(read):
    lines = [
        line(f"{doc}-{n}", "Rules. " * 300 + f"Document {doc}. " * 100 + str(n)) for doc in "abcd" for n in range(9)
    ]
    random.Random(0).shuffle(lines)
    assert len(list(groupby(it.custom_id[0] for it in read(jsonl(lines)).lines))) == 4
