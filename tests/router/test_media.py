"""An engine is never made to fetch what the operator has not allowed."""

import json

import pytest

from router.protocol import ModelSpec
from tests.router.conftest import bearer, chat, key

INLINE = "data:image/png;base64," + "A" * 600_000


def with_media(url):
    source = {"type": "image", "source": {"type": "url", "url": url}}
    return [
        ("chat/completions", chat([{"type": "image_url", "image_url": {"url": url}}])),
        ("chat/completions", chat([{"text": "x"}, {"video_url": url}])),
        ("chat/completions", chat([{"image_url": {"url": INLINE}}, {"audio_url": {"a": {}, "url": url}}])),
        ("messages", chat([source])),
        ("messages", chat([{"type": "tool_result", "content": [source]}])),
        ("responses", {"model": "m", "input": [{"content": [{"type": "input_image", "image_url": url}]}]}),
        ("responses", {"model": "m", "input": [{"type": "function_call_output", "output": [{"image_url": url}]}]}),
        ("rerank", {"model": "r", "query": "q", "documents": {"content": [{"image_url": {"url": url}}]}}),
    ]


@pytest.fixture
async def rig(rig):
    models = (("m", "generate", rig.a), ("r", "rerank", rig.b))
    await rig.serve(*(ModelSpec(name, task, replicas=(it,), media_domains=("ok.test",)) for name, task, it in models))
    return rig


@pytest.mark.parametrize(
    "url",
    [
        "http://no.test/a",
        "https://ok.test.no.test/",
        "https://ok.test@no.test/",
        "https://ok.test\\@no.test",
        "file:///a",
    ],
)
async def test_other_urls_are_refused_in_every_dialect(rig, url):
    for route, body in with_media(url):
        assert (await rig.ask(body, path=f"/v1/{route}")).error["code"] == "media_url_not_allowed"


@pytest.mark.parametrize("url", ["https://OK.test:8443/a.png?x=1", INLINE], ids=["allowed", "inline"])
async def test_inline_media_and_allowed_domains_pass_unchanged(rig, url):
    for route, body in with_media(url):
        assert (await rig.send(body, path=f"/v1/{route}"))[1].request.json == body | {"model": "served"}


@pytest.mark.parametrize(
    "part",
    [rb'{"image_\u0075r\u006c": "h\u0074tp://no.test"}', b'{"image_url": {"url": "data:,", "url": "http://no.test"}}'],
)
async def test_escapes_and_repeated_keys_hide_nothing(rig, part):
    body = b'{"model": "m", "messages": [{"role": "user", "content": [%b]}]}' % part
    assert (await rig.ask(body)).error["code"] == "media_url_not_allowed"


async def test_a_url_that_is_only_talked_about_passes(rig):
    link = {"url": "https://no.test", "image_url": "https://no.test", "uuid": "1"}
    await rig.allow(key("a"))
    body = chat(
        [{"type": "text", "text": json.dumps(link)}, {"type": "tool_use", "input": link}, {"citations": [link]}]
    )
    assert (await rig.send(body, path="/v1/messages", headers=bearer("a")))[1].request.json["messages"] == body[
        "messages"
    ]


async def test_a_key_cannot_name_cached_media(rig):
    await rig.allow(key("a"))
    refused = await rig.ask(chat([{"type": "image_url", "image_url": None, "uuid": "theirs"}]), headers=bearer("a"))
    assert (refused.status, "'uuid'" in refused.error["message"]) == (400, True)


async def test_a_prompt_too_intricate_to_check_is_refused(rig):
    assert "fewer parts" in (await rig.ask(chat([{"image_url": "data:,"}] + [{}] * 500_000))).error["message"]
