"""One contract for both engines: the official clients, through a whole pool.

It always runs on the stub. It also runs on real vLLM, through Ray Serve, when POOL_VLLM names a CPU build.
"""

import contextlib
import itertools
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from pool.engines.vllm.client import EngineClient
from router.dialects.requests import BY_PATH
from tests.batches.conftest import ended, line, results, submit
from tests.running import ROOT, Pool, anthropic_sdk, eventually, survivors

VLLM = os.environ.get("POOL_VLLM")
ASK = [{"role": "user", "content": "Name the capital of France, then describe it."}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "strict": True,  # without it, vLLM enforces only the name
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Oslo"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(
    scope="module",
    params=["--stub", pytest.param("--cpu", marks=pytest.mark.skipif(not VLLM, reason="POOL_VLLM is not set"))],
)
def pool(request, tmp_path_factory, collector):
    pool = Pool(tmp_path_factory.mktemp("contract"), (ROOT / "examples/cpu.toml").read_text(), POOL_VLLM=VLLM or "")
    pool.env |= collector.env
    pool.key, pool.ray = pool.create_key("tester"), request.param == "--cpu"
    with pool.up(request.param, "3", wait_s=600):
        yield pool


@pytest.fixture(scope="module")
def client(pool):
    return pool.client()


def chat(client, **fields):
    return client.chat.completions.create(
        **{"model": "chat", "messages": ASK, "temperature": 0, "max_tokens": 8} | fields
    )


def socket_of(pool, model):
    pid = next(gpu["engine_pid"] for gpu in pool.status()["gpus"] if gpu["model"] == model)
    return psutil.Process(pid).cmdline()[-1]


def metric(address, name):
    with socket.socket(socket.AF_UNIX) as engine:
        engine.connect(address)
        engine.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        return float(re.search(rf"^vllm:{name}{{.* (.*)", engine.makefile().read(), re.MULTILINE)[1])


def test_the_catalog_is_listed_with_its_context_lengths(client):
    assert [model.id for model in client.models.list()] == ["chat", "embed", "rerank"]
    assert client.models.retrieve("chat").context_length == 4096


def test_a_chat_answer_is_the_same_streamed_or_not(client):
    whole, chunks = chat(client), list(chat(client, stream=True))
    assert whole.choices[0].message.content == "".join(each.choices[0].delta.content or "" for each in chunks) != ""
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert chunks[0].choices[0].delta.role == whole.choices[0].message.role == "assistant"
    assert (whole.model, whole.usage.completion_tokens) == ("chat", 8)
    assert whole.id == f"chatcmpl-{whole._request_id}"
    assert not any(each.usage for each in chunks)


def test_usage_comes_last_to_those_who_ask(client):
    *_, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (chat(client).usage.prompt_tokens, 8)


def test_n_answers_share_one_prompt(client):
    fields = {"n": 2, "temperature": 1, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    whole = chat(client, **fields)
    assert [choice.index for choice in whole.choices] == [0, 1]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (chat(client).usage.prompt_tokens, 6)
    choices = [each.choices[0] for each in chat(client, stream=True, **fields)]
    assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client discourages this route
def test_a_completion_is_the_same_streamed_or_not(client):
    fields = {"model": "chat", "prompt": "The capital of France is", "temperature": 0, "max_tokens": 4}
    streamed = "".join(each.choices[0].text for each in client.completions.create(stream=True, **fields))
    assert client.completions.create(**fields).choices[0].text == streamed != ""


def test_a_forced_tool_call_follows_its_schema_streamed_or_not(client):
    fields = {
        "tools": [WEATHER],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "max_tokens": 80,
    }
    (call,) = chat(client, **fields).choices[0].message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Oslo")
    parts = [part for each in chat(client, stream=True, **fields) for part in each.choices[0].delta.tool_calls or ()]
    assert parts[0].id and parts[0].function.name == "get_weather"
    assert json.loads("".join(part.function.arguments or "" for part in parts)) == json.loads(call.function.arguments)


def test_a_json_schema_is_followed(client):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": WEATHER["function"]["parameters"]}}
    assert set(json.loads(chat(client, response_format=form, max_tokens=80).choices[0].message.content)) == {"city"}


def test_a_repeated_prompt_hits_the_cache_unless_its_salt_differs(client):
    def cached(salt):
        messages = [{"role": "user", "content": "one two three " * 60}]
        usage = chat(client, messages=messages, max_tokens=1, extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens

    assert cached("a/b") == 0
    assert 0.5 < cached("a/b") < 1
    assert cached("c") == 0


def test_embeddings_are_unit_vectors_that_put_like_texts_together(client):
    texts = ["the cat sat on the mat", "a cat sat on a mat", "quarterly revenue grew"]
    response = client.embeddings.create(model="embed", input=texts)  # as base64, the client's default
    cat, also_cat, revenue = (each.embedding for each in response.data)
    assert math.hypot(*cat) == pytest.approx(1, abs=1e-3)
    assert math.dist(cat, also_cat) < math.dist(cat, revenue)
    assert response.usage.prompt_tokens > 10
    (plain,) = client.embeddings.create(model="embed", input=texts[0], encoding_format="float").data
    assert plain.embedding == pytest.approx(cat, abs=1e-4)


def test_rerank_puts_the_relevant_document_first(client):
    documents = ["Bananas are yellow.", "Paris is the capital of France.", "It rains."]
    body = {"model": "rerank", "query": "capital of France", "documents": documents, "top_n": 2}
    best, second = client.post("/rerank", body=body, cast_to=object)["results"]
    assert (best["index"], best["document"]["text"]) == (1, documents[1])
    assert best["relevance_score"] > second["relevance_score"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": "a " * 5000}]}, "maximum context length is 4096"),
        ({"max_tokens": 5000}, "max_tokens=5000"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"extra_body": {"structured_outputs": {"regex": "("}}}, "regex"),
    ],
    ids=["long prompt", "long answer", "range", "type", "grammar"],
)
def test_the_engines_400_stays_a_400(client, stream, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(client, stream=stream, **fields)


def test_requests_in_parallel_are_each_answered_and_counted(pool, client):
    before = pool.model("chat")["admitted"]
    with ThreadPoolExecutor(8) as threads:
        counts = threads.map(lambda count: chat(client, max_tokens=count).usage.completion_tokens, range(1, 9))
    assert list(counts) == list(range(1, 9))
    model = pool.model("chat")
    assert (model["admitted"] - before, model["in_flight"], model["refused"]) == (8, 0, 0)
    assert model["ttft_p99_s"] > 0


def test_a_response_is_the_same_streamed_or_not(client):
    fields = {"model": "chat", "input": ASK, "instructions": "Be brief.", "temperature": 0, "max_output_tokens": 8}
    whole, events = client.responses.create(**fields), list(client.responses.create(stream=True, **fields))
    assert whole.output_text == "".join(it.delta for it in events if it.type == "response.output_text.delta") != ""
    assert events[-1].response.usage.output_tokens == whole.usage.output_tokens == 8


@pytest.mark.parametrize("stream", [False, True])
def test_responses_call_a_tool_and_take_its_result(client, stream):
    fields = {"model": "chat", "tools": [{"type": "function", **WEATHER["function"]}], "temperature": 0}
    forced = {"tool_choice": {"type": "function", "name": "get_weather"}, "max_output_tokens": 80}
    answer = client.responses.create(input=ASK, stream=stream, **fields, **forced)
    (call,) = (list(answer)[-1].response if stream else answer).output
    assert (call.name, json.loads(call.arguments)["city"] in ("Paris", "Oslo")) == ("get_weather", True)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    assert client.responses.create(input=[*ASK, call, result], max_output_tokens=4, **fields).usage.output_tokens


@pytest.fixture(scope="module")
def messages(pool):
    return anthropic_sdk().Anthropic(base_url=pool.status()["url"], api_key=pool.key, max_retries=0).messages


def test_a_message_is_the_same_streamed_or_not_and_its_tokens_can_be_counted(client, messages):
    fields = {"model": "chat", "messages": ASK, "max_tokens": 8, "extra_body": {"temperature": 0}}
    whole = messages.create(**fields)
    with messages.stream(**fields) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text != ""
    counted = messages.count_tokens(model="chat", messages=ASK).input_tokens
    tokenized = client.post(
        str(client.base_url.join("/tokenize")), body={"model": "chat", "messages": ASK}, cast_to=object
    )
    assert counted == tokenized["count"] == chat(client).usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_messages_call_a_tool_and_take_its_result(messages, stream):
    tool = {"name": "get_weather", "strict": True, "input_schema": WEATHER["function"]["parameters"]}
    fields = {"model": "chat", "tools": [tool], "extra_body": {"temperature": 0}}
    forced = fields | {"messages": ASK, "tool_choice": {"type": "tool", "name": "get_weather"}, "max_tokens": 80}
    if stream:
        with messages.stream(**forced) as events:
            call = events.get_final_message().content[-1]
    else:
        call = messages.create(**forced).content[-1]
    assert (call.name, call.input["city"] in ("Paris", "Oslo")) == ("get_weather", True)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    turns = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert messages.create(messages=turns, max_tokens=4, **fields).usage.output_tokens


@pytest.mark.parametrize("recording", sorted(ROOT.glob("tests/clients/*.jsonl")), ids=lambda path: path.stem)
def test_the_recorded_requests_of_real_clients_are_served(pool, client, recording):
    for request in map(json.loads, recording.read_text().splitlines()):
        path, body = request["path"], request["body"]
        if body["model"].startswith("claude-"):
            body["model"] = "chat"
        if (route := BY_PATH[path.partition("?")[0]]).task == "generate":  # a CPU is too slow for the whole answer
            body[route.limits[-1]] = 80 if body.get("tool_choice") == "required" else 2
        answer = client.post(str(client.base_url.join(path)), body=body, cast_to=str)
        assert re.search(r'"usage":\{|\[DONE]', answer) and '"error":{' not in answer, answer


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_conversation_of_three_turns_has_a_tool_call(client, stream):
    def turn(given, previous=None, **fields):
        fields = {"model": "chat", "temperature": 0, "max_output_tokens": 16, "previous_response_id": previous} | fields
        if not stream:
            return (response := client.responses.create(input=given, **fields)), response.output
        events = list(client.responses.create(input=given, stream=True, **fields))
        return events[-1].response, [it.item for it in events if it.type == "response.output_item.done"]

    forced = {"tools": [{"type": "function", **WEATHER["function"]}], "tool_choice": "required"}
    first, (call, *_) = turn("What is the weather in Oslo?", **forced, max_output_tokens=80)
    assert json.loads(call.arguments)["city"] in ("Paris", "Oslo")
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "It is sunny."}
    second, (message,) = turn([output], first.id)
    third, _ = turn("And tomorrow?", second.id)
    assert third.output_text and third.usage.input_tokens > second.usage.input_tokens + 5
    assert client.responses.retrieve(third.id).previous_response_id == second.id
    items = [it.to_dict() for it in client.responses.input_items.list(third.id, order="asc")]
    assert [items[0]["role"], items[1]["type"], items[-3]["output"]] == ["user", "function_call", "It is sunny."]
    by_reference = [{"type": "item_reference", "id": it["id"]} for it in items]
    by_reference[1]["id"], by_reference[-2]["id"] = call.id, message.id  # as a client has them from a stream's events
    assert turn(by_reference)[0].usage.input_tokens == third.usage.input_tokens


def test_batches_run_on_each_endpoint_and_give_the_answers_of_live_requests(client):
    bodies = {
        "/v1/chat/completions": {"model": "chat", "max_tokens": 4, "temperature": 0},
        "/v1/completions": {"model": "chat", "max_tokens": 4},
        "/v1/responses": {"model": "chat", "max_output_tokens": 16},
        "/v1/embeddings": {"model": "embed"},
    }
    texts, answers = {"short": ASK[0]["content"], "other": "Hello", "long": "word " * 9000}, {}
    files = {url: [line(*each, url, **body) for each in texts.items()] for url, body in bodies.items()}
    for url, batch in [(url, submit(client, lines, url)) for url, lines in files.items()]:
        batch = ended(client, batch, 600)
        answers[url], errors = results(client, batch.output_file_id), results(client, batch.error_file_id)
        assert (answers[url].keys(), errors["long"]["response"]["status_code"]) == ({"short", "other"}, 400)
    body = answers["/v1/chat/completions"]["short"]["response"]["body"]
    assert body["choices"][0]["message"]["content"] == chat(client, max_tokens=4).choices[0].message.content


def test_anthropics_limits_suit_a_small_model_that_cannot_think(messages):
    fields = {"model": "chat", "max_tokens": 128_000, "thinking": {"type": "enabled", "budget_tokens": 2000}}
    with messages.stream(messages=ASK, **fields) as stream:
        assert next(stream.text_stream)
    with messages.stream(messages=ASK, **fields | {"max_tokens": 4090}) as stream:  # with the prompt, it is too many
        assert next(stream.text_stream)


def test_a_prompt_over_the_context_gets_the_errors_by_which_agents_compact(client, messages):
    long = [{"role": "user", "content": "word " * 9000}]
    for ask in (lambda: chat(client, messages=long), lambda: client.responses.create(model="chat", input=long)):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask()
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic_sdk().BadRequestError, match=r"prompt is too long: \d+ tokens > 4096 maximum"):
        messages.create(model="chat", messages=long, max_tokens=8)


def test_a_rag_flow_runs_through_langchain(pool, client):
    command = [sys.executable, ROOT / "examples/rag.py", str(client.base_url), "chat", "embed", "rerank"]
    printed = subprocess.check_output(command, env={"OPENAI_API_KEY": pool.key}, text=True)
    assert re.match(r"Source: Paris is the capital of France.\nAnswer: \w+", printed)


def test_the_ledger_has_what_each_api_told_and_keys_share_no_cache(pool, messages):
    prompt, told = [{"role": "user", "content": "red green blue " * 60}], []
    for name in ("first", "second"):
        key = pool.create_key(name)
        ours = openai.OpenAI(base_url=pool.client().base_url, api_key=key)
        theirs = anthropic_sdk().Anthropic(base_url=pool.status()["url"], api_key=key).messages
        with theirs.stream(model="chat", messages=prompt, max_tokens=2) as stream:
            a = stream.get_final_message().usage
        b = ours.responses.create(model="chat", input=prompt, max_output_tokens=3).usage
        c = chat(ours, messages=prompt).usage
        assert a.cache_read_input_tokens == 0 < b.input_tokens_details.cached_tokens
        cached = b.input_tokens_details.cached_tokens + c.prompt_tokens_details.cached_tokens
        told.append((name, 3, 3 * c.prompt_tokens, cached, a.output_tokens + b.output_tokens + c.completion_tokens))
    rows = json.loads(pool.do("usage", "--by", "key", "--json"))["rows"]
    columns = "key", "requests", "prompt_tokens", "cached_tokens", "completion_tokens"
    assert [tuple(map(row.get, columns)) for row in rows[:2]] == told


def test_vllms_span_is_a_child_of_the_pools(pool, client, collector):
    if pool.status()["backend"] == "stub":
        pytest.skip("the stub makes no spans")
    chat(client, extra_headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
    spans = eventually(lambda: {"chat chat", "llm_request"} <= (found := collector.trace("ab" * 16)).keys() and found)
    assert spans["llm_request"].parent_span_id == spans["chat chat"].span_id


def test_no_log_holds_a_prompt_or_a_key(pool, client):
    secret = "sesame"
    contents = secret, f"{secret} " * 9000, [{"type": secret}], [{"type": "text", "text": [secret]}], {secret: 1}
    contents += (
        [{"type": "tool_use", "name": [secret], "input": {secret: secret}}],
        [{"type": "image", "source": {"data": secret}}],
    )
    for path, content, stream in itertools.product(
        ("chat/completions", "messages", "responses"), contents, (False, True)
    ):
        turns = [{"role": "user", "content": content}]
        body = {
            "model": "chat",
            "messages": turns,
            "input": turns,
            "max_tokens": 1,
            "max_output_tokens": 1,
            "stream": stream,
        }
        with contextlib.suppress(openai.APIStatusError):
            client.post(f"/{path}", body=body, cast_to=str)
    files = [pool.folder / "up.log", *pool.state.glob("logs/*"), *pool.state.glob("ledger*"), pool.state / "keys.json"]
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    assert len(lines) > 10 and not [line for line in lines if secret.encode() in line or pool.key.encode() in line]


def test_a_stream_that_is_closed_stops_in_the_engine(pool, client):
    engine = socket_of(pool, "chat")
    with chat(client, stream=True, max_tokens=4000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        generated = metric(engine, "generation_tokens_total")
    eventually(lambda: metric(engine, "num_requests_running") == 0)
    assert metric(engine, "generation_tokens_total") - generated < 2000


@pytest.mark.parametrize(("model", "task"), [("chat", "generate"), ("embed", "embed"), ("rerank", "rerank")])
async def test_the_monitors_probe_does_real_work_that_its_counters_show(pool, model, task):
    engine = EngineClient(socket_of(pool, model))
    before = await engine.progress()
    assert await engine.probe(model, task)
    assert await engine.progress() not in (before, None)
    await engine.close()


@pytest.mark.parametrize(
    ("victim", "signum"),
    [("API server", signal.SIGKILL), ("engine core", signal.SIGKILL), ("engine core", signal.SIGSTOP)],
)
def test_a_lost_process_of_vllm_leaves_no_orphan_and_the_replica_returns(pool, client, victim, signum):
    if pool.status()["backend"] == "stub":
        pytest.skip("the stub is one process")
    server = psutil.Process(next(pid for model, pid in pool.gpus("model", "engine_pid") if model == "chat"))
    family = [server, *server.children(recursive=True)]
    core = next(each for each in family if "EngineCor" in each.name())
    stream = chat(client, stream=True, max_tokens=500, extra_body={"ignore_eos": True})
    next(stream)
    (server if victim == "API server" else core).send_signal(signum)
    with pytest.raises(openai.APIError):
        list(stream)
    eventually(lambda: not survivors(each.pid for each in family))
    eventually(lambda: server.pid not in pool.gpus("engine_pid"))
    assert pool.run("status", "--wait", "400").returncode == 0
    assert chat(client).choices[0].message.content


STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]


def story_stream(api, client, messages):
    """Returns a stream at temperature 0, and the function that gives the text of one of its events."""
    limits = {"model": "chat", "stream": True, "extra_body": {"temperature": 0, "ignore_eos": True}}
    usage = {"max_tokens": 60, "stream_options": {"include_usage": True}}
    if api == "responses":
        return client.responses.create(input=STORY, max_output_tokens=60, **limits), lambda it: getattr(it, "delta", "")
    if api == "messages":
        stream = messages.create(messages=STORY, max_tokens=60, **limits)
        return stream, lambda it: it.delta.text if it.type == "content_block_delta" else ""
    if api == "completions":
        stream = client.completions.create(prompt="Once upon a time", **usage, **limits)
        return stream, lambda it: it.choices and it.choices[0].text
    stop = ["The End of it"] if api == "chat with a stop string" else None
    stream = client.chat.completions.create(messages=STORY, stop=stop, **usage, **limits)
    return stream, lambda it: it.choices and it.choices[0].delta.content


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("api", ["chat", "chat with a stop string", "completions", "responses", "messages"])
def test_a_stream_whose_engine_is_killed_has_the_text_and_the_bill_of_an_undisturbed_one(pool, client, messages, api):
    if api != "chat" and pool.status()["backend"] == "stub":
        pytest.skip("the router's own tests cover the stub")
    if pool.gpus("model")[2] != "chat":
        pool.do("move", "2", "chat", "--force")
    runs = []
    for kills_after in (None, 10):
        assert pool.run("status", "--wait", "400").returncode == 0
        engines, texts = dict(pool.gpus("id", "engine_pid")), []
        stream, text_of = story_stream(api, client, messages)
        for text in filter(None, map(text_of, stream)):
            texts.append(text)
            if len(texts) == kills_after:
                os.kill(engines[stream.response.headers["x-pool-replica"]], signal.SIGKILL)
        row = json.loads(pool.do("why", stream.response.headers["x-request-id"], "--json"))
        assert bool(row["lost_replica"]) == bool(kills_after)
        runs.append(("".join(texts), row["outcome"], row["prompt_tokens"], row["completion_tokens"]))
    assert runs[0] == runs[1]


def test_the_self_test_passes(pool):
    if pool.status()["backend"] == "stub":
        pytest.skip("test_selftest.py covers the stub")
    assert pool.run("status", "--wait", "400").returncode == 0
    ran = pool.spawn("selftest", "--yes", "--seconds", "3", "--json", timeout_s=800)
    results = {check["name"]: check["result"] for check in json.loads(ran.stdout)["checks"]}
    assert (ran.returncode, results["chat: answers"], results["chat: prefix cache"]) == (0, "passed", "passed"), results
