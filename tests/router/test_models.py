"""Model names, routes, and the errors for wrong ones."""

import pytest

from router.protocol import ModelSpec
from tests.router.conftest import chat
from tests.wire import ANSWER, whole


@pytest.mark.parametrize("path", ["org/name-1.5", "org%2Fname-1.5", "team/large"])
async def test_names_with_slashes_work_in_a_path_encoded_or_not(rig, path):
    await rig.serve(ModelSpec("org/name-1.5", aliases=("team/large",), replicas=(rig.a,)))
    assert (await rig.get(f"/v1/models/{path}")).json["id"] == "org/name-1.5"


@pytest.mark.parametrize("name", [b"org/name", b"org\\/name", b"large"])
async def test_a_name_or_an_alias_reaches_its_own_model(rig, name):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), ModelSpec("org/name", aliases=("large",), replicas=(rig.b,)))
    client, call = await rig.send(b'{"model":"%b","messages":[]}' % name)
    call.send(whole(ANSWER))
    headers = (await client.response()).headers
    assert (call.engine, headers["x-pool-replica"], headers["x-pool-tier"]) == ("b", "GPU-b", "standard")
    assert headers["x-request-id"] == call.request.headers["x-request-id"] == (await rig.records())[0].id


async def test_the_most_specific_pattern_wins_and_an_exact_name_beats_any(rig):
    aliases = {"large": ("claude-*",), "small": ("claude-*haiku*",), "claude-x": ()}
    await rig.serve(*(ModelSpec(name, aliases=each) for name, each in aliases.items()))
    for name in ("claude-opus-5", "claude-", "claude-3-haiku-1", "claude-x", "claud"):
        await rig.ask(chat(model=name))
    assert [record.model for record in await rig.records(5)] == ["large", "large", "small", "claude-x", None]


async def test_aliases_are_listed_as_models_only_on_request(rig):
    await rig.serve(ModelSpec("m", aliases=("large", "claude-*"), context_length=64, replicas=(rig.a,)))
    for query, names in (("", ["m"]), ("?aliases=true", ["m", "large"])):
        listed = (await rig.get(f"/v1/models{query}")).json["data"]
        assert [(each["id"], each["max_model_len"]) for each in listed] == [(name, 64) for name in names]


async def test_an_unknown_model_gets_close_matches(rig):
    await rig.serve(ModelSpec("llama-3.3-70b"), ModelSpec("gemma-3-27b"))
    response = await rig.ask(chat(model="Llama-3.3-70"))
    assert (response.status, response.error["code"]) == (404, "model_not_found")
    assert "'llama-3.3-70b'" in response.error["message"]
    assert "gemma" not in response.error["message"]


async def test_a_model_without_a_replica_is_unlisted_and_says_why(rig):
    await rig.serve(ModelSpec("m", listed=False, unavailable_reason="it waits for `pool add-gpu`"))
    response = await rig.ask(chat())
    assert (response.status, response.error["code"], response.headers["retry-after"]) == (503, "model_unavailable", "5")
    assert "pool add-gpu" in response.error["message"]
    assert (await rig.get("/v1/models")).json["data"] == []
    assert [(await rig.get(path)).status for path in ("/health", "/ready")] == [200, 503]


async def test_the_wrong_route_for_a_model_names_the_right_one(rig):
    response = await rig.ask({"model": "m", "input": "x"}, path="/v1/embeddings")
    assert response.status == 400
    assert "/v1/chat/completions" in response.error["message"]


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "DELETE", "OPTIONS", "PATCH"])
@pytest.mark.parametrize(
    "path",
    ["/", "/docs", "/openapi.json", "/metrics", "/invocations", "/v1/models/", "/v1/rerank/", "/v1/../sleep", "/%ff"],
)
async def test_no_other_route_is_reachable_and_no_framework_error_leaks(rig, method, path):
    response = await rig.get(path, method)
    assert response.status in (404, 405)
    assert set(response.json) == {"error"}
    assert set(response.error) == {"message", "type", "param", "code"}
    assert response.headers["x-request-id"]
    assert rig.calls.empty()


async def test_a_wrong_method_is_told_the_right_one(rig):
    response = await rig.get("/v1/chat/completions")
    assert (response.status, response.headers["allow"], response.error["code"]) == (405, "POST", "method_not_allowed")


async def test_a_bug_in_the_router_is_an_api_error_too(rig, monkeypatch):
    monkeypatch.setattr(rig.worker.state.catalog, "find", lambda name: 1 / 0)
    for response in (await rig.ask(chat()), await rig.get("/v1/models/m")):
        assert (response.status, response.error["code"]) == (500, "internal_error")
