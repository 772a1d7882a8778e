"""What a response format allows: as a rule of a grammar, and as a check on a given reply."""

import json
import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from groupwise.config.response_format import subschemas
from groupwise.types import ResponseFormat

LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
"""JSON is written as `json.dumps` writes it. With no choice of white space, a model cannot run on
in it, and all that lies between two values is forced."""


def reply_rule(response_format: ResponseFormat, number: int) -> tuple[str, str]:
    """Return the name and the body of a grammar's rule for the format, in llguidance's Lark."""
    if isinstance(response_format, list):
        replies = (json.dumps(reply, ensure_ascii=False) for reply in response_format)
        return f"REPLY_{number}", " | ".join(replies)  # In capitals it is one lexeme, however many.
    for part in subschemas(schema := _closed(response_format)):
        _step_inside_bounds(part)
    return f"reply_{number}", f"%json {json.dumps(schema | {'x-guidance': LAYOUT})}"


def _step_inside_bounds(schema: dict[str, Any]) -> None:
    """In a range narrower than 1, llguidance 1.9 allows an excluded whole bound nearest to 0."""
    lows, highs = (
        [schema[name] for name in names if type(schema.get(name)) in (int, float)]
        for names in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    )
    if lows and highs and 0 < (high := min(highs)) - (low := max(lows)) < 1:
        step = 10.0 ** (math.floor(math.log10(high - low)) - 8)
        if schema.get("exclusiveMinimum") == low == abs(round(low)):
            schema["minimum"] = low + step
        if schema.get("exclusiveMaximum") == high == -abs(round(high)):
            schema["maximum"] = high - step


def fault_finder(response_format: ResponseFormat) -> Callable[[str], str | None]:
    """Return a function that says why the format does not allow a reply, or None if it does.

    JSON is judged by its value, whatever its white space and the order of its keys.
    """
    if isinstance(response_format, list):
        allowed = {reply.strip() for reply in response_format}
        return lambda reply: None if reply.strip() in allowed else "it is not one of the replies"
    from jsonschema import Draft202012Validator, validators  # Slow to import.
    from referencing import Registry

    schema = _closed(response_format)
    # With a registry of its own, a validator never fetches a schema that this one refers to.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())

    def fault(reply: str) -> str | None:
        try:
            value = json.loads(reply)
        except (ValueError, RecursionError):
            return "it is not JSON"
        return next((f"{error.message:.200}" for error in validator.iter_errors(value)), None)

    return fault


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema with no unnamed keys in an object that names its keys and says no more.

    A model would otherwise invent keys without end. A schema that builds an object from several
    parts stays as it is, since each part would then forbid the others' keys.
    """
    parts = list(subschemas(closed := deepcopy(schema)))
    if not any(map(_is_composed, parts)):
        for part in parts:
            named, required = part.get("properties"), part.get("required", [])
            if not (isinstance(named, dict) and isinstance(required, list)):
                continue
            part.setdefault("type", "object")  # Or any number or string would satisfy it.
            if all(key in list(named) for key in required) and "minProperties" not in part:
                part.setdefault("additionalProperties", False)
    return closed


def _is_composed(schema: dict[str, Any]) -> bool:
    has_keys = schema.keys() & {"properties", "required", "minProperties"}
    return "allOf" in schema or bool(has_keys and schema.keys() & {"anyOf", "oneOf", "$ref"})
