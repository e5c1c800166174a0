"""`pool stub` and the pool_stub fixture, as an application's tests use them."""

import json
import os
import signal
import socket
import subprocess
import sys

import openai
import pytest

from tests.in_process import run_pool
from tests.stub.test_replies import EXAMPLE

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(pool_stub):
    with openai.OpenAI(base_url=pool_stub.openai_base_url, api_key="any", max_retries=0) as client:
        yield client


def complete(client, model, prompt):
    return client.post("/completions", body={"model": model, "prompt": prompt}, cast_to=object)


def rerank(client, **fields):
    return client.post("/rerank", body={"query": "a", "documents": ["b", "a"], **fields}, cast_to=object)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_its_replies_keeps_no_state_and_exits_cleanly_amid_a_stream(tmp_path, number):
    command = [sys.executable, "-m", "pool", "stub", "--port", "0", "--json", "--replies", EXAMPLE]
    env = os.environ | {"HOME": str(tmp_path), "POOL_STATE_DIR": str(tmp_path / "state")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=tmp_path, env=env) as process:
        try:
            with openai.OpenAI(
                base_url=json.loads(process.stdout.readline())["openai_base_url"], api_key="k"
            ) as client:
                assert complete(client, "m", "capital of France")["choices"][0]["text"] == "Paris."
                endless = {"stream": True, "extra_body": {"ignore_eos": True}}
                with client.chat.completions.create(model="m", messages=HELLO, **endless):
                    process.send_signal(number)
                    assert (process.communicate(timeout=20), process.returncode) == ((b"", b""), 0)
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())


def test_a_missing_file_exits_2_and_a_taken_port_1(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = ["--port", str(taken.getsockname()[1])]
        for args, status, fix in ((["--replies", tmp_path / "no"], 2, "--replies names"), ([], 1, "with --port")):
            done = run_pool("stub", *port, *args)
            assert (done.returncode, fix in done.stderr) == (status, True)


def test_any_name_works_on_every_route_and_is_echoed(client):
    name = "org/Some-model.1"
    assert client.chat.completions.create(model=name, messages=HELLO).model == name
    assert {each.model for each in client.chat.completions.create(model=name, messages=HELLO, stream=True)} == {name}
    assert complete(client, name, "Hi")["model"] == name
    assert client.embeddings.create(model=name, input="Hi").model == name
    assert rerank(client, model=name)["model"] == name


@pytest.mark.parametrize("text", ["one", "two"])
def test_a_tests_replies_do_not_reach_the_next(pool_stub, client, text):
    pool_stub.reply(contains="hello", text=text)
    assert client.chat.completions.create(model="m", messages=HELLO).choices[0].message.content == text


def test_errors_come_the_scripted_number_of_times_on_any_route(pool_stub, client):
    pool_stub.reply(text="This is for no embedding.", model="e")
    pool_stub.reply(status=429, retry_after_s=7, message="Slow down.", times=2)
    for ask in (lambda: client.embeddings.create(model="e", input="Hi"), lambda: rerank(client, model="r")):
        with pytest.raises(openai.RateLimitError, match="Slow down") as caught:
            ask()
        assert (caught.value.code, caught.value.response.headers["retry-after"]) == ("overloaded", "7")
    pool_stub.reply(status=500, times=1)
    with pytest.raises(openai.InternalServerError):
        client.chat.completions.create(model="m", messages=HELLO, stream=True)
    assert client.chat.completions.create(model="m", messages=HELLO).choices[0].finish_reason == "stop"


def test_the_fixture_loads_a_file_and_raises_for_a_mistake(pool_stub, client):
    with pytest.raises(ValueError, match="Did you mean contains"):
        pool_stub.reply(contain="a", text="b")
    pool_stub.load(EXAMPLE)
    answer = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Weather?"}])
    assert answer.choices[0].message.tool_calls[0].function.name == "get_weather"


def test_the_plugin_loads_no_library():
    code = "import sys, pytest; old = {*sys.modules}; import pool.testing.plugin; print(*{*sys.modules} - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"pool"}
