#!/usr/bin/env python3
"""Runs each client of examples/clients against a pool, and records its requests for the contract suite.

    .venv/bin/python scripts/record_clients.py URL --python PYTHON --npm FOLDER

The pool needs the models chat (with the alias claude-*), embed and rerank. PYTHON has the Python clients, and FOLDER
the node_modules of the others. Each client gets a fresh HOME and an empty environment. Some call their makers, so run
this where only loopback can be reached. The recordings keep each request's structure, and none of its long texts.
"""

import argparse
import asyncio
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

ROOT = Path(__file__).resolve().parent.parent
MAX_TEXT = 60
MAX_REQUESTS = 6
TIMEOUT_S = 120
REFERS_TO_STORE = re.compile(rb'"item_reference"|"previous_response_id": ?"')  # no other pool could serve it again
PRIVATE_FIELDS = ("user_id", "x-codex-turn-metadata")


def without_prose(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: without_prose(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [without_prose(each, name) for each in value]
    if not isinstance(value, str) or name == "arguments":
        return value
    if name == "definition":
        return 'start: "a"'
    if len(value) > MAX_TEXT or name in ("description", *PRIVATE_FIELDS) or re.search(r"/tmp/|You are", value):
        return "." if name == "pattern" else "text"
    return value


def furnish(home: Path, npm: Path) -> None:
    (home / "node_modules").symlink_to(npm / "node_modules")
    (home / "notes.txt").write_text("Hello.\n")


async def record(example: Path, options: argparse.Namespace) -> bool:
    requests: list[dict[str, Any]] = []
    statuses: list[int] = []

    async def forward(request: web.Request) -> web.Response:
        body = await request.read()
        headers = {name: value for name, value in request.headers.items() if name.lower() != "transfer-encoding"}
        async with aiohttp.request(request.method, options.url + request.path_qs, data=body, headers=headers) as answer:
            if request.method == "POST":
                statuses.append(answer.status)
            if request.method == "POST" and not REFERS_TO_STORE.search(body):
                requests.append({"path": request.path_qs, "body": without_prose(json.loads(body))})
            return web.Response(body=await answer.read(), status=answer.status, content_type=answer.content_type)

    app = web.Application(client_max_size=32 << 20)
    app.router.add_route("*", "/{path:.*}", forward)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    with tempfile.TemporaryDirectory() as home:
        furnish(Path(home), options.npm)
        node = Path(shutil.which("node") or "/usr/bin/node")
        env = {"HOME": home, "PATH": f"{options.npm}/node_modules/.bin:{node.parent}:/usr/bin:/bin"}
        env |= {"POOL_URL": f"http://127.0.0.1:{runner.addresses[0][1]}", "POOL_KEY": options.key}
        program = {".py": options.python, ".mjs": node, ".sh": "sh"}[example.suffix]
        client = await asyncio.create_subprocess_exec(program, shutil.copy(example, home), cwd=home, env=env)
        try:
            await asyncio.wait_for(client.wait(), TIMEOUT_S)
        except TimeoutError:
            client.kill()
    await runner.cleanup()
    has_passed = client.returncode == 0 and set(statuses) == {200}
    print(f"== {example.name}: {'passed' if has_passed else 'FAILED'}, with the statuses {statuses}", flush=True)
    if has_passed:
        lines = dict.fromkeys(
            json.dumps(each, separators=(",", ":")) for each in requests[:MAX_REQUESTS] + requests[-2:]
        )
        (ROOT / "tests/clients" / f"{example.stem}.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--python", required=True)
    parser.add_argument("--npm", required=True, type=lambda folder: Path(folder).resolve())
    parser.add_argument("--key", default="none")
    options = parser.parse_args()
    examples = sorted(each for each in (ROOT / "examples/clients").iterdir() if each.is_file())
    passes = [asyncio.run(record(example, options)) for example in examples]
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
