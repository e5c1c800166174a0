import json

from tests.running import eventually

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, text="Hello", url=CHAT, **body):
    prompt = {CHAT: {"messages": [{"role": "user", "content": text}]}, "/v1/completions": {"prompt": text}}
    body = {"model": "m", **prompt.get(url, {"input": text}), **body}
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in lines).encode()


def submit(client, lines, endpoint=CHAT, **fields):
    file = client.files.create(file=("in.jsonl", lines if isinstance(lines, bytes) else jsonl(lines)), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)


def ended(client, batch, timeout_s=60):
    return eventually(lambda: (now := client.batches.retrieve(batch.id)).status in ENDED and now, timeout_s)


def results(client, file_id):
    """Returns a result file's lines by custom id, each of which must be there once."""
    lines = list(map(json.loads, client.files.content(file_id).content.splitlines())) if file_id else []
    by_id = {each["custom_id"]: each for each in lines}
    assert len(by_id) == len(lines)
    return by_id
