"""The ways in which `response_format` may be given."""

import json
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from groupwise import Config, UsageError
from groupwise.config.recipe import as_recipe
from groupwise.runs.manifest import folder_spec

SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"const": {"typ": 1}}}}


def read(value, **options):
    return Config(response_format=value, **options).response_format


def test_a_pydantic_model_is_stored_as_its_schema():
    class Ticket(BaseModel):
        urgency: Literal["low", "high"]

    saved = as_recipe(Config(response_format=Ticket))["response_format"]
    assert saved["properties"]["urgency"]["enum"] == ["low", "high"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", json.dumps(SCHEMA).encode("utf-8-sig"), SCHEMA),
        ("a.schema", json.dumps(SCHEMA, indent=2).encode("utf-16"), SCHEMA),
        ("a.json", b'["a, b", "c"]', ["a, b", "c"]),
        ("a.yaml", b"type: string\n", {"type": "string"}),
        ("a.txt", "[x] a, b\r\n\r\n café \r\n".encode(), ["[x] a, b", "café"]),
    ],
)
def test_a_file_is_stored_as_its_contents(name, content, expected):
    Path(name).write_bytes(content)
    assert json.dumps(read(name)) == json.dumps(read(Path(name))) == json.dumps(expected)


def test_replies_and_openais_wrappers_are_read():
    assert read("yes, no,yes") == ["yes", "no"]
    assert read((1, 2)) == ["1", "2"]
    assert read({"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}) == SCHEMA
    assert read({"type": "json_object"}) == {"type": "object"}


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ("schema.json", {}, "no such file"),
        ([True, False], {}, "Put each in quotes"),
        ([], {}, "allows no reply"),
        (["a", " "], {}, "not a reply"),
        (["\ud800"], {}, "response_format"),
        ('{"type": ', {}, "line 1 is not valid JSON"),
        ({"name": "string"}, {}, "not a JSON Schema"),
        ({"type": "array", "items": {"requried": []}}, {}, "no keyword 'requried'.*'required'"),
        ({"const": {1, 2}}, {}, "not plain JSON"),
        (dict, {}, "give a JSON Schema"),
        ("a,b", {"stop": "b"}, "stop needs response_format to be unset"),
        ("a,b", {"backend": "mlx"}, "response_format needs backend=pytorch"),
        ("a,b", {"backend": "jax"}, "response_format needs backend=pytorch"),
        ("a,b", {"sampler_urls": "http://localhost:1"}, "without vLLM"),
        ("a,b", {"tools": "calculator"}, "without tools"),
        ("a,b", {"teacher": "other"}, "without a teacher"),
    ],
)
def test_what_cannot_work_is_refused(value, options, message):
    with pytest.raises(UsageError, match=message):
        read(value, **options)


def test_an_export_cannot_have_a_file_of_this_machine_read():
    Path("private.txt").write_text("a\nb\n")
    manifest = {"format_version": 1, "options": {"response_format": "private.txt"}}
    Path("groupwise.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match="names a file"):
        folder_spec(Path())
