"""The replies file, and its effect on each of the engine's APIs."""

import asyncio
from pathlib import Path

import openai
import pytest

from pool.engines.stub.script import Question
from pool.errors import UsageError
from pool.testing.replies import Replies
from pool.testing.server import _engines
from tests.running import anthropic_sdk

EXAMPLE = Path(__file__).parents[2] / "examples/replies.toml"


def loaded(path):
    (replies := Replies()).load(path, "--replies")
    return replies


@pytest.fixture
async def clients():
    async with _engines(loaded(EXAMPLE)) as snapshot:
        url = snapshot.models[0].replicas[0].address
        async with (
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0) as ours,
            anthropic_sdk().AsyncAnthropic(base_url=url, api_key="any", max_retries=0) as theirs,
        ):
            yield ours.responses, theirs.messages


def said(content, model="m"):
    return {"model": model, "max_tokens": 99, "messages": [{"role": "user", "content": content}]}


async def test_responses_and_messages_follow_the_example(clients):
    responses, messages = clients
    response = await responses.create(model="a/b", input="The Capital of\nFrance?")
    assert (response.model, response.output_text) == ("a/b", "Paris.")
    (call,) = (await responses.create(model="m", input="Weather?")).output
    assert (call.name, call.arguments) == ("get_weather", '{"city":"Oslo","days":2}')

    (use,) = (await messages.create(**(asked := said("Weather?")))).content
    assert (use.name, use.input) == ("get_weather", {"city": "Oslo", "days": 2})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "rain"}
    asked["messages"] += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert [block.text for block in (await messages.create(**asked)).content] == ["It is raining in Oslo."]

    busy = responses.create(model="busy", input="Hi"), messages.create(**said("Hi", "busy"), stream=True)
    errors = await asyncio.gather(*busy, return_exceptions=True)
    assert [type(each) for each in errors] == [openai.RateLimitError, anthropic_sdk().RateLimitError]
    assert [each.response.headers["retry-after"] for each in errors] == ["1", "1"]
    assert (await responses.create(model="busy", input="Hi")).output_text.startswith("This is a stub answer")


async def test_it_thinks_only_when_asked_to(clients):
    for fields, kinds in (({}, ["text"]), ({"thinking": {"type": "adaptive"}}, ["thinking", "text"])):
        assert [block.type for block in (await clients[1].create(**said("Hi"), **fields)).content] == kinds


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "replies.toml").write_bytes(EXAMPLE.read_text().replace("\n", newline).encode(encoding))
    assert loaded(path)(Question("m", "capital of france", takes_text=True)).text == "Paris."


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ('[[reply]]\nText = "a"', "Did you mean text?"),
        ('[[Reply]]\ntext = "a"', "Did you mean reply?"),
        ('[reply]\ntext = "a"', "two brackets"),
        ('text = "a"', "Put it under a line [[reply]]"),
        ("[[reply]\n", "starts with the line [[reply]]"),
        ('[[reply]]\ncontains = "a"', "exactly one of text, tool and status; it has none"),
        ('[[reply]]\ntext = "a"\nstatus = 500', "it has text and status"),
        ('[[reply]]\ntext = "a"\narguments = {}', "arguments goes with tool"),
        ('[[reply]]\nstatus = "429"', "whole number, without quotes"),
        ("[[reply]]\nstatus = 200", "greater than or equal to 400"),
        ("[[reply]]\nstatus = 500\nretry_after_s = 1", "only with 429 and 503"),
        ("version = 2", "it must be 1"),
        pytest.param('[[reply]]\ntext = "a"\n' * 1001, "at most 1000", id="too many"),
    ],
)
def test_a_mistake_names_its_fix(tmp_path, text, fix):
    (path := tmp_path / "replies.toml").write_text(text)
    with pytest.raises(UsageError) as caught:
        loaded(path)
    assert fix in str(caught.value)
