"""The kinds of values that users write in TOML files. Each check's message says what to write instead."""

import ipaddress
import os
import re
import shlex
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

MAX_NAME_LENGTH = 200


def _name(text: str) -> str:
    if not (0 < len(text) <= MAX_NAME_LENGTH and text.isprintable() and text == text.strip() and text[0] != "-"):
        raise ValueError(f"use 1 to {MAX_NAME_LENGTH} printable characters, with no leading '-' and no outer spaces")
    return text


def _argument(text: str) -> str:
    if "\0" in text:
        raise ValueError("remove the NUL character")
    return text


def _source(text: str) -> str:
    if not text.strip() or text[0] == "-" or "://" in text:
        raise ValueError('use a Hub id such as "org/repo", or a folder')
    return _argument(text)


def is_path(source: str) -> bool:
    """Returns whether a model's source can only be a folder, and not a Hub id."""
    return source.startswith(("/", ".", "~"))


def _revision(text: str) -> str:
    if not re.fullmatch(r"\w[\w./+-]{0,199}", text) or ".." in text:
        raise ValueError('use a commit, a tag or a branch of the repository, such as "v1.0"')
    return text


def _command(text: str) -> str:
    if not shlex.split(_argument(text)):
        raise ValueError("use the path or the name of a command")
    return text


def _variable(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError("use the name of an environment variable: letters, digits and underscores")
    return text


def base_url(text: str) -> str:
    url = urlsplit(text)
    plain = text.isascii() and text.isprintable() and " " not in text and not url.query and not url.fragment
    if not plain or url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError('use an address such as "http://127.0.0.1:9100"')
    if "@" in url.netloc:
        raise ValueError("leave credentials out of the address, and name the key's variable in api_key_env")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


def _service_url(text: str, own_path: str, example: str, credentials_in: str) -> str:
    """Returns the address of a service without the path of its API, which people often paste along."""
    if "@" in text:
        raise ValueError(f"leave credentials out of the address, and use {credentials_in}")
    found = re.fullmatch(rf"(https?://(?:[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::\d+)?)(?:{own_path})?/?", text.lower())
    if not found or urlsplit(found[1]).port == 0:
        raise ValueError(f'use an address such as "{example}", with no path')
    return found[1]


def _bmc_url(text: str) -> str:
    return _service_url(text, "/redfish(?:/v1)?", "https://bmc.example.com", "user and password_env")


def _fabric_address(text: str) -> str:
    return _service_url(text.strip(), "/liqid(?:/api/v2)?", "https://director.example.com:8443", "credentials_env")


def _bmc_user(text: str) -> str:
    if not text or not text.isprintable() or ":" in text:
        raise ValueError("use the name of an account on the BMC, with no colon")
    return text


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _domain(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", text.lower()):
        raise ValueError('use a whole host name such as "images.example.com", with no scheme, port or wildcard')
    return text.lower()


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z-]+://[a-z0-9.:\[\]-]+/?", text.lower()):
        raise ValueError('use an origin such as "https://app.example.com", with no path; or "*" for all')
    return text.lower().removesuffix("/")


def _folder(text: str) -> str:
    if not os.path.isabs(path := os.path.expanduser(_argument(text))):
        raise ValueError('use a whole path such as "/nvme/kv"')
    return path


def _omittable(text: str) -> str:
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,63}", name := text.strip().lower()):
        raise ValueError('use the name of one top-level field of a request, such as "cache_salt"')
    if name in ("model", "messages", "prompt", "input", "query", "documents", "stream"):
        raise ValueError(f"no request can be served without {name}; remove it")
    return name


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Words = BeforeValidator(_words)
Name = Annotated[str, AfterValidator(_name)]
Argument = Annotated[str, BeforeValidator(_number_as_text), AfterValidator(_argument)]
Command = Annotated[str, AfterValidator(_command)]
Variable = Annotated[str, AfterValidator(_variable)]
Amount = Annotated[float, Field(ge=0, le=1e6)]
Source = Annotated[str, AfterValidator(_source)]
Revision = Annotated[str, AfterValidator(_revision)]
Folder = Annotated[str, AfterValidator(_folder)]
BaseUrl = Annotated[str, AfterValidator(base_url)]
BmcUrl = Annotated[str, AfterValidator(_bmc_url)]
BmcUser = Annotated[str, AfterValidator(_bmc_user)]
FabricAddress = Annotated[str, AfterValidator(_fabric_address)]
MachineName = Annotated[Name, BeforeValidator(_number_as_text)]
Domain = Annotated[str, AfterValidator(_domain)]
Origin = Annotated[str, AfterValidator(_origin)]
OmittableField = Annotated[str, AfterValidator(_omittable)]
Port = Annotated[int, Field(ge=0, le=65535)]
