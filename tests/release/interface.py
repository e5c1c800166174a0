"""Lists the public interface of the installed gpu-pool, one line for each thing that a program may rely on."""

import json
import re
import shutil
import urllib.request
from pathlib import Path

import typer

from pool.cli import app

RELEASE = Path(__file__).parent / "e211c93"
SECRETS = json.loads((RELEASE / "secrets.json").read_text()) if (RELEASE / "secrets.json").exists() else {}
HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/chat/completions": {"model": "chat", "messages": HELLO, "max_tokens": 2},
    "/v1/completions": {"model": "chat", "prompt": "Hello", "max_tokens": 2},
    "/v1/responses": {"model": "chat", "input": "Hello", "max_output_tokens": 16},
    "/v1/messages": {"model": "chat", "messages": HELLO, "max_tokens": 2},
    "/v1/messages/count_tokens": {"model": "chat", "messages": HELLO},
    "/tokenize": {"model": "chat", "prompt": "Hello"},
    "/v1/billing": {"requestIds": []},
    **dict.fromkeys(("/v1/models", "/v1/models/chat", "/openrouter/models", "/health", "/ready")),
}


def copy_state(pool):
    shutil.copytree(RELEASE / "state", pool.state)
    for name in ("models.toml", "jobs.toml"):
        shutil.copy(RELEASE / name, pool.folder)


def commands(command=None, name="pool"):
    command = command or typer.main.get_command(app)
    yield f"command {name}"
    for parameter in command.params:
        for flag in parameter.opts if parameter.param_type_name == "option" else ():
            yield f"flag {name} {flag}"
    for position, _ in enumerate(each for each in command.params if each.param_type_name == "argument"):
        yield f"argument {name} {position}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def settings(config_class):
    schema = config_class.model_json_schema()

    def keys(node, path):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        for name, child in node.get("properties", {}).items():
            yield f"setting {path}{name}"
            yield from keys(child, f"{path}{name}.")
        for child in node.get("anyOf", ()):
            yield from keys(child, path)
        if isinstance(child := node.get("additionalProperties"), dict):
            yield from keys(child, f"{path}*.")

    return keys(schema, "")


def of_running_pool(pool):
    """Returns the routes, headers, JSON fields and metrics of a pool that runs from the release's state folder."""
    status, lines = pool.status(), []
    for path, body in ROUTES.items():
        headers = {"authorization": f"Bearer {SECRETS['acme']}", "content-type": "application/json"}
        request = urllib.request.Request(status["url"] + path, body and json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            lines += [f"route {path}", *_fields(path, json.loads(response.read() or "null"))]
            lines += [f"header {path} {name}" for name in map(str.lower, response.headers) if name.startswith("x-")]
            if path == "/v1/chat/completions":
                request_id = response.headers["x-request-id"]

    def fields_of(command):
        name = re.sub(r" [^-].*", "", command) if not command.startswith("keys") else " ".join(command.split()[:2])
        return list(_fields(f"pool {name}", json.loads(pool.run(*command.split(), "--json").stdout)))

    lines += fields_of("keys create newcomer --rpm 5")
    others = ["status", "advise", "check", "apply", "usage", "keys list", "keys set newcomer --rpm 6", "logs 0"]
    others += [f"why {request_id}", "fit 7b", "plan jobs.toml", "bench --simulate --seconds 2 --input 50 --output 5"]
    for command in others:
        lines += fields_of(command)
    lines += fields_of("keys revoke newcomer")
    for path in ("/status", "/view"):
        with urllib.request.urlopen(status["ops_url"] + path) as response:
            lines += _fields(f"ops {path}", json.load(response))
    with urllib.request.urlopen(status["ops_url"] + "/metrics") as response:
        text = response.read().decode()
    lines += [f"metric {name} {kind}" for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE)]
    for name, labels in re.findall(r"^(\w+){(.*)}", text, re.MULTILINE):
        lines += [f"label {name} {label}" for label in re.findall(r'(\w+)="', labels)]
    return lines


def _fields(source, value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _fields(source, item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"json {source}: {path}.{key}"
            yield from _fields(source, item, f"{path}.{key}")
