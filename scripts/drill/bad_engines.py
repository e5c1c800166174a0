"""Gives each model a healthy engine and one that passes its health check but fails in one way, and later recovers."""

import asyncio
import json
import socket
import time

import aiohttp
from aiohttp import web
from rig import Rig, require

from pool.interpreter import python_module
from pool.node.child import Child

KINDS = ("500", "502", "503", "504", "401", "404", "429", "garbage", "nothing")
GOOD_S, BAD_S, BACK_WITHIN_S = 10, 90, 30


class Engines:
    """Forwards /good/... and /KIND/... to one stub engine. While `is_bad`, each POST to a kind fails in that way."""

    def __init__(self, stub_url: str) -> None:
        self.is_bad = False
        self._stub_url = stub_url

    async def answer(self, request: web.Request) -> web.StreamResponse:
        kind, path = request.match_info["kind"], request.match_info["path"]
        if self.is_bad and kind != "good" and request.method == "POST":
            if kind == "nothing":
                await asyncio.Event().wait()
            return web.Response(status=int(kind) if kind.isdigit() else 200, body=b"\xff<html>")
        async with aiohttp.request(request.method, f"{self._stub_url}/{path}", data=await request.read()) as answer:
            response = web.StreamResponse(status=answer.status, headers={"content-type": answer.content_type})
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
            return response


async def drill(rig: Rig) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [*python_module("pool.engines.stub"), "serve", "m-8b", "--fd", str(server.fileno())]
        stub = Child.start(command, rig.folder / "stub.log", pass_fds=[server.fileno()])
        engines = Engines(f"http://127.0.0.1:{server.getsockname()[1]}")
    app = web.Application()
    app.router.add_route("*", "/{kind}/{path:.*}", engines.answer)
    await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        await _run(rig, engines, f"http://127.0.0.1:{runner.addresses[0][1]}")
    finally:
        await runner.cleanup()
        stub.signal(9)


async def _run(rig: Rig, engines: Engines, url: str) -> None:
    rig.write_catalog("".join(f"[models.{it}]\nurls = {json.dumps([f'{url}/{it}', f'{url}/good'])}\n" for it in KINDS))
    async with rig.up(0), rig.traffic(list(KINDS), rate=2 * len(KINDS)) as calls:
        await asyncio.sleep(GOOD_S)
        engines.is_bad = True
        await asyncio.sleep(BAD_S)
        faults = {it["model"]: it["faults"] for it in (await rig.status())["replicas"] if it["label"] == "url-1"}
        engines.is_bad, recovered_at = False, time.monotonic()
        await asyncio.sleep(2 * BACK_WITHIN_S)

    print("| It answers | Requests | Failed | Its faults | Longest request | Serves again after | Its share then |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    shares = []
    for kind in KINDS:
        own = [call for call in calls if call.body["model"] == kind]
        served = [call.started_at - recovered_at for call in own if call.replica == "url-1"]
        later = [call.replica == "url-1" for call in own if call.started_at >= recovered_at + BACK_WITHIN_S]
        shares.append(sum(later) / len(later))
        print(
            f"| {kind} | {len(own)} | {sum(bool(call.failure) for call in own)} | {faults[kind]} "
            f"| {max(call.ended_at - call.started_at for call in own):.1f} s "
            f"| {min((at for at in served if at > 0), default=float('inf')):.1f} s | {shares[-1]:.0%} |"
        )
    require(not any(call.failure for call in calls), "requests failed")
    require(min(shares) >= 0.25, f"an engine did not have its traffic back after {BACK_WITHIN_S} s")
