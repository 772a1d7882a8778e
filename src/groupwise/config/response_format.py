"""How `response_format` may be written. It is kept as the schema or the replies themselves."""

import difflib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PydanticUserError

from groupwise.errors import first_line
from groupwise.system.text import read_text
from groupwise.types import ResponseFormat

MOST_CHARACTERS = 500_000

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_DECIDING = ("type", "enum", "const", "$ref", "properties", "anyOf", "oneOf", "allOf")
_KEYWORDS = {
    *(*_SCHEMAS_BY_NAME, *_SCHEMAS, *_DECIDING, "required", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "additionalItems", "minProperties", "maxProperties"),
}


def schema_or_replies(value: Any) -> ResponseFormat | None:
    """Return the format that a file, a Pydantic model, a mapping, a list or "a,b,c" gives."""
    if value is None:
        return None
    try:
        if isinstance(value, str | os.PathLike):
            value = _from_text(os.fspath(value))
        elif isinstance(value, type) and issubclass(value, BaseModel):
            value = value.model_json_schema()
        if isinstance(value, list | tuple):
            return _replies(value)
        if isinstance(value, Mapping):
            return _schema(value)
    except (RecursionError, TypeError, PydanticUserError) as error:
        raise ValueError(f"it is not plain JSON ({first_line(error)})") from None
    raise ValueError("give a JSON Schema, a Pydantic model, a list of replies, or a file")


def _from_text(text: str) -> Any:
    if os.path.isfile(name := os.path.expanduser(text)):
        return _from_file(Path(name))
    if text.lstrip().startswith(("{", "[")):
        return _parsed(text)
    if "," not in text:
        raise ValueError("there is no such file. For a list of replies, write a,b,c")
    return [reply.strip() for reply in text.split(",") if reply.strip()]


def _from_file(path: Path) -> Any:
    if path.stat().st_size > 4 * MOST_CHARACTERS:
        raise ValueError(f"it has over {MOST_CHARACTERS:,} characters. Is it the right file")
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        from groupwise.config.recipe import parse_yaml  # That module needs this one.

        return parse_yaml(text, str(path))
    if suffix == ".json" or text.lstrip().startswith("{"):
        return _parsed(text)
    if suffix != ".txt":
        raise ValueError("give a .json or .yaml file, or a .txt file with a reply on each line")
    return [line.strip() for line in text.split("\n") if line.strip()]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg})") from None


def _replies(values: Any) -> list[str]:
    for value in values:
        if type(value) is not int and not (isinstance(value, str) and value.strip()):
            raise ValueError(
                f"{value!r:.60} is not a reply. Put each in quotes, since YAML reads yes, no and "
                "1.10 as other values"
            )
    if not values:
        raise ValueError("it allows no reply. List some")
    return list(dict.fromkeys(map(str, _as_json(values))))


def _schema(given: Mapping[str, Any]) -> dict[str, Any]:
    """Also take the wrappers of OpenAI's API, which people copy with the schema in them."""
    schema: dict[str, Any] = _as_json(dict(given))
    if schema == {"type": "json_object"}:
        return {"type": "object"}
    for key in ("json_schema", "schema"):
        if isinstance(schema.get(key), dict):
            schema = schema[key]
    if not schema.keys() & _DECIDING:
        raise ValueError('it is not a JSON Schema. Write {"type": "object", "properties": ...}')
    # JSON Schema ignores a keyword that it does not know, so a misspelt one would go unseen.
    for word in sorted({word for part in subschemas(schema) for word in part} - _KEYWORDS):
        for meant in difflib.get_close_matches(word, _KEYWORDS, n=1, cutoff=0.85):
            raise ValueError(f"a JSON Schema has no keyword {word!r}. Write {meant!r}")
    return schema


def _as_json(value: Any) -> Any:
    text = json.dumps(value, allow_nan=False, ensure_ascii=False)
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"it has over {MOST_CHARACTERS:,} characters. Shorten it")
    return json.loads(text.encode())


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield a schema and all the schemas within it, but no value of a `const` or an `enum`."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SCHEMAS:
                yield from subschemas(value)
            elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                yield from subschemas(list(value.values()))
