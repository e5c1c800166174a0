"""The Files and Batch APIs with the official client, on `pool stub`."""

import httpx
import openai
import pytest

from tests.batches.conftest import CHAT, ended, line, results, submit
from tests.running import eventually


@pytest.fixture(scope="module")
def client(_pool_stub_process):
    with openai.OpenAI(
        base_url=_pool_stub_process.openai_base_url, api_key="any", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def test_files_are_kept_as_sent_listed_in_pages_and_deleted(client):
    contents = [bytes(range(256)) * 9000 + b"\r\n--", b"", b"x"]
    expiry = {"anchor": "created_at", "seconds": 3600}
    files = [client.files.create(file=('../"é".jsonl', it), purpose="batch", expires_after=expiry) for it in contents]
    assert [client.files.content(it.id).content for it in files] == contents
    assert (files[0].bytes, files[0].expires_at - files[0].created_at) == (len(contents[0]), 3600)
    assert client.files.retrieve(files[0].id) == files[0] and "é" in files[0].filename
    assert list(client.files.list(purpose="batch", order="asc", limit=2))[-3:] == files
    for file in client.files.list(limit=1):  # each cursor is a file that has just been deleted
        assert client.files.delete(file.id).deleted
    assert not list(client.files.list())
    for use in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            use(files[0].id)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"json": {}}, "multipart/form-data"),
        ({"files": {"purpose": (None, "batch")}}, "no 'file'"),
        ({"files": {"file": b"x"}}, "'purpose' must be batch"),
        ({"files": [("file", b"x"), ("file", b"y")]}, "two files"),
        ({"files": {"file": b"x", "purpose": (None, "b" * 2000)}}, "over 1024 bytes"),
        ({"files": {"file": b"x"}, "data": {"purpose": "batch", "expires_after[seconds]": "5"}}, "3,600 to"),
        ({"content": b"--b\r\n", "headers": {"content-type": "multipart/form-data; boundary=b"}}, "cannot be read"),
    ],
)
def test_a_bad_upload_is_told_the_cause(client, sent, cause):
    answer = httpx.post(f"{client.base_url}files", verify=False, **sent)
    assert answer.status_code == 400 and cause in answer.json()["error"]["message"]


def test_each_endpoint_runs_and_the_usage_adds_up(client):
    urls = CHAT, "/v1/completions", "/v1/responses", "/v1/embeddings"
    batches = [submit(client, [line(n, url=url) for n in range(70)], url, metadata={"a": url}) for url in urls]
    assert [it.id for it in client.batches.list(limit=3)][:4] == [it.id for it in reversed(batches)]
    for url, batch in zip(urls, (ended(client, it) for it in batches), strict=True):
        assert (batch.status, batch.model, batch.metadata, batch.error_file_id) == ("completed", "m", {"a": url}, None)
        answers = [it["response"] for it in results(client, batch.output_file_id).values()]
        assert len(answers) == batch.request_counts.completed == 70 and {it["status_code"] for it in answers} == {200}
        assert batch.usage.total_tokens == sum(it["body"]["usage"]["total_tokens"] for it in answers) > 0
        assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


def test_a_rejected_line_goes_to_the_error_file_and_a_busy_engine_costs_no_line(client, pool_stub):
    pool_stub.reply(contains="bad", status=400, message="No.")
    pool_stub.reply(status=429, retry_after_s=0, times=4)
    batch = ended(client, submit(client, [line("good"), line("bad", "bad")]))
    (failure,) = results(client, batch.error_file_id).values()
    assert (failure["response"]["status_code"], failure["response"]["body"]["error"]["message"]) == (400, "No.")
    assert (list(results(client, batch.output_file_id)), batch.request_counts.failed) == (["good"], 1)


def test_a_cancelled_batch_keeps_what_has_finished_and_accounts_for_every_line(client, pool_stub):
    pool_stub.reply(contains="stuck", status=503, retry_after_s=60)
    batch = submit(client, [line("done"), line("left", "stuck")])
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed)
    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = ended(client, batch)
    assert batch.status == client.batches.cancel(batch.id).status == "cancelled"
    assert list(results(client, batch.output_file_id)) == ["done"]
    assert results(client, batch.error_file_id)["left"]["error"]["code"] == "batch_cancelled"


def test_a_bad_file_or_a_missing_one_fails_the_batch_after_its_creation(client):
    bad = ended(client, submit(client, [line("a"), line("b", stream=True)]))
    assert (bad.status, [(it.code, it.line) for it in bad.errors.data]) == ("failed", [("streaming_unsupported", 2)])
    missing = client.batches.create(input_file_id="file-0", endpoint=CHAT, completion_window="24h")
    assert (missing.status, missing.errors.data[0].code) == ("failed", "invalid_request")
    with pytest.raises(openai.NotFoundError):
        client.batches.retrieve("batch_0")


@pytest.mark.parametrize(
    "bad",
    [
        {"endpoint": "/v1/messages"},
        {"completion_window": "1h"},
        {"metadata": {"a": 1}},
        {"metadata": {"a": "x" * 513}},
        {"output_expires_after": {"anchor": "created_at", "seconds": 1}},
    ],
)
def test_a_bad_field_is_refused_at_creation(client, bad):
    with pytest.raises(openai.BadRequestError, match=next(iter(bad))):
        client.batches.create(**{"input_file_id": "file-0", "endpoint": CHAT, "completion_window": "24h"} | bad)
