"""What the control plane learns from each kind of engine at a URL, with listings in the real programs' shapes."""

import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pool.domain.deployment import Served
from pool.engines.vllm.client import EngineClient, NotAnsweringError, UnwellError
from router.protocol import Software

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@contextlib.asynccontextmanager
async def engine(routes):
    """Yields a client of an engine that answers each path with a document, or with a status and a text."""

    async def answer(request):
        found = routes.get(request.path, (404, "404 page not found"))
        return web.Response(status=found[0], text=found[1]) if isinstance(found, tuple) else web.json_response(found)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app) as server:
        client = EngineClient(str(server.make_url("")))
        try:
            yield client
        finally:
            await client.close()


def listing(*models):
    return {"/v1/models": {"object": "list", "data": list(models)}}


@pytest.mark.parametrize(
    ("model", "served"),
    [
        ({"id": "m:latest", "owned_by": "library"}, Served("m:latest", software=Software.OLLAMA)),
        (
            {"id": "m.gguf", "aliases": ["m"], "owned_by": "llamacpp", "meta": {"n_ctx": 512}},
            Served("m.gguf", 512, software=Software.LLAMA_CPP),
        ),
        ({"id": "m", "owned_by": "sglang", "max_model_len": 64}, Served("m", 64, software=Software.SGLANG)),
        ({"id": "m", "owned_by": "gpu-pool", "context_length": 32}, Served("m", 32, software=Software.GPU_POOL)),
        ({"id": "m", "owned_by": ["anyone"], "max_model_len": 10**30}, Served("m")),
        ({"id": "m", "max_model_len": -1}, Served("m")),
    ],
)
async def test_the_model_its_context_and_the_software_are_read_from_the_listing(model, served):
    async with engine(listing({"id": "other"}, model) | {"/apply-template": {"prompt": "Hi Well"}}) as client:
        assert await client.served(("m",)) == served


async def test_an_engine_with_no_health_route_is_judged_by_its_listing():
    async with engine(routes := listing({"id": "m"})) as client:
        await client.check_health()
        routes["/v1/models"] = 500, ""
        with pytest.raises(UnwellError, match="/v1/models answers 500"):
            await client.check_health()


async def test_sglang_is_not_made_to_generate_for_each_health_check():
    routes = listing({"id": "m", "owned_by": "sglang"}) | {"/health": {}, "/ready": (503, "")}
    async with engine(routes) as client:
        await client.served(("m",))
        with pytest.raises(UnwellError, match="/ready answers 503"):
            await client.check_health()


async def test_a_llama_cpp_that_closes_a_final_message_is_not_trusted_to_continue_one():
    routes = listing({"id": "m", "owned_by": "llamacpp"}) | {"/apply-template": {"prompt": "Hi Well<|im_end|>"}}
    async with engine(routes) as client:
        assert not (await client.served(("m",))).continues_chats


async def test_an_ollama_with_no_model_is_not_ready():
    async with engine({"/v1/models": {"data": None}}) as client:
        with pytest.raises(NotAnsweringError, match="lists no model"):
            await client.served(("m",))


@pytest.mark.parametrize(
    ("routes", "fault"),
    [
        ({CHAT: {"choices": []}}, ""),
        ({CHAT: (500, "no chat template"), COMPLETIONS: {"choices": []}}, ""),
        ({CHAT: (429, ""), COMPLETIONS: (503, "the queue is full")}, ""),
        ({CHAT: (400, "max_tokens is too small")}, ""),
        ({CHAT: (502, "")}, "it answers 502 to a test request"),
        ({CHAT: (401, "")}, "it answers 401 to a test request"),
        ({CHAT: (200, "<html>")}, "its answer to a test request is unreadable"),
    ],
)
async def test_a_test_request_finds_only_faults_that_are_surely_the_engines(routes, fault):
    async with engine(routes) as client:
        assert await client.find_fault("m", "generate") == fault


@pytest.mark.parametrize(("version", "kv_tokens"), [("0.19.1+rocm721", 1600), ("0.8.5", None)])
async def test_a_vllm_gives_its_version_and_a_supported_one_may_state_its_cache_in_blocks(version, kv_tokens):
    metrics = 'vllm:cache_config_info{block_size="16",mamba_block_size="99",num_gpu_blocks="100"} 1.0'
    routes = listing({"id": "m", "owned_by": "vllm"}) | {"/version": {"version": version}, "/metrics": (200, metrics)}
    async with engine(routes) as client:
        assert await client.served(("m",)) == Served("m", None, kv_tokens, Software.VLLM, vllm_version=version)
