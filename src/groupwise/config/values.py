"""How the options' values may be written."""

import io
import json
import os
import re
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, ValidationInfo, WrapValidator

from groupwise.config.address import Address

MOST_SAMPLES = 2**16
MOST_PER_STEP = 2**20
"""The most completions in one step."""

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def byte_count(value: Any) -> Any:
    """Return a size such as 8GB or 512MiB in bytes."""
    if value is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?|)b?", str(value).strip().lower())
    if not match or (size := float(match[1]) * _UNITS[match[2]]) < 10**6:
        raise ValueError("give a size with its unit, such as 8GB or 512MiB")
    return int(size)


def _comma_list(value: Any) -> Any:
    if isinstance(value, str):
        items = re.sub(r"^\[(.*)\]$", r"\1", value.strip()).split(",")  # A list, in quotes.
        return [item.strip() for item in items if item.strip()]
    return one_or_more(value)


def one_or_more(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def pairs(value: Any) -> Any:
    """Return "a=1,b=2" as a mapping. Any value that is not text is returned unchanged."""
    if not isinstance(value, str):
        return value
    items = [item.partition("=") for item in _comma_list(value)]
    if not all(sign for _, sign, _ in items):
        raise ValueError("write pairs, as in name=value,other=value")
    return {name.strip(): given.strip() for name, _, given in items}


def list_as_json(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple) else value


def named_sets(value: Any) -> Any:
    """Return each held-out set as a mapping of options. A bare value is the set's `data`."""
    if not isinstance(value := pairs(value), dict):
        return value
    return {
        name: _with_addresses(name, given) if isinstance(given, dict) else {"data": given}
        for name, given in value.items()
    }


def _with_addresses(set_name: str, options: dict[Any, Any]) -> dict[str, Any]:
    named = {str(option).replace("-", "_"): value for option, value in options.items()}
    return named | {
        option: Address(url, f"{set_name}.{option}")
        for option, url in named.items()
        if option.endswith("_url") and isinstance(url, str)
    }


def known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("name a text encoding, such as utf-8, cp1252 or utf-16-le") from None
    return name


def server_url(url: str, option: str = "url") -> Address:
    address = Address(url, option)
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("give a server's base, such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("give no password or query, and put its key in the api_key_env variable")
    return Address(address.given.rstrip("/"), address.option)


def server_urls(value: Any) -> Any:
    """Return each of a list of URLs under a name of its own, since each may have its own secret."""
    if not isinstance(urls := _comma_list(value), list | tuple):
        return urls
    return [
        Address(url, f"sampler_urls[{index}]") if isinstance(url, str) else url
        for index, url in enumerate(urls)
    ]


def model_or_url(value: Any, info: ValidationInfo) -> Any:
    is_url = isinstance(value, str) and value.startswith(("http://", "https://"))
    return Address(value, str(info.field_name)) if is_url else value


def is_command(agent: Any) -> bool:
    """Return whether the `agent` option is a command, and not a function or its FILE:NAME."""
    return isinstance(agent, str) and not re.fullmatch(r"(?i).+(?:\.py:\w+|>:\S+)", agent)


def function_or_command(value: Any, info: ValidationInfo) -> Any:
    if not (value is None or callable(value) or (isinstance(value, str) and value.strip())):
        raise ValueError("give path/to/file.py:function, a command, or in Python a function")
    return Address(value, str(info.field_name)) if is_command(value) else value


def key_variables(value: Any) -> Any:
    """Return the name of an environment variable, or a mapping from hosts to such names."""
    value = pairs(value) if isinstance(value, str) and "=" in value else value
    for name in value.values() if isinstance(value, dict) else [value]:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Z_][A-Z0-9_]*", name)):
            raise ValueError("give the name of an environment variable in capitals, not the key")
    if not isinstance(value, dict):
        return value
    hosts = {urlsplit(h if "//" in str(h) else f"//{h}").netloc: n for h, n in value.items()}
    return {host.lower(): name for host, name in hosts.items()}


def _as_address(make: Callable[[str, str], Address]) -> WrapValidator:
    """Return a validator that keeps an `Address`, which Pydantic would make a plain `str`."""

    def validate(value: Any, as_text: Callable[[Any], str], info: ValidationInfo) -> Address:
        return make(value if isinstance(value, Address) else as_text(value), str(info.field_name))

    return WrapValidator(validate)


Url = Annotated[str, _as_address(server_url)]
UrlOrCommand = Annotated[str, Field(min_length=1), _as_address(Address)]
Commas = BeforeValidator(_comma_list)
PathText = BeforeValidator(_path_as_text)
Text = Annotated[str, Field(min_length=1)]
Tag = Annotated[str, Field(pattern=r"^[^<>/\s]+$")]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(gt=0, le=MOST_SAMPLES)]
Length = Annotated[int, Field(gt=0, le=10**7)]
Seconds = Annotated[float, Field(gt=0, le=10**6)]
