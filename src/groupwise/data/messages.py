"""Read a list of turns, in any published layout, as messages of one form.

A message has a `role` and a `content` that are text. Where they apply, it also has
`reasoning_content`, `tool_calls` with parsed arguments, and a `weight` in a warm-up's loss. It
keeps any other key, for the chat template. An image stands in the content as its tag.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unicodedata import normalize

from groupwise.data.ambiguity import refuse
from groupwise.data.columns import fold, from_cell
from groupwise.data.images.markers import PLACEHOLDER, in_reply
from groupwise.data.images.row_image import RowImage
from groupwise.data.tool_calls import ToolCall, to_calls, with_json_arguments
from groupwise.errors import UsageError
from groupwise.types import Message

ROLES = ("system", "user", "assistant", "tool")
JSON_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
"""Matches the start of a cell that may hold messages as JSON, or as Python writes them."""

_CALL = "tool_call"
"""The role of a call that is published as a turn of its own."""
_ROLE_NAMES = {
    **{role: role for role in ROLES},
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys((_CALL, "function_call"), _CALL),
    **dict.fromkeys(("function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("observation", "observations"), "tool"),
}
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_CALL_KEYS = ("tool_calls", "function_call")
_WEIGHT_KEYS = (
    "weight",
    "loss_weight",
    "loss",
    "loss_scale",
    "step_loss_mask",
    "train",
    "training",
)
_SPAN_KEYS = ("train_detail", "train_details")
_READ_KEYS = frozenset((*_THOUGHT_KEYS, *_CALL_KEYS, *_WEIGHT_KEYS, *_SPAN_KEYS, "masked"))
_THOUGHT_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "tool_use")
_TAGGED_CALLS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
IMAGE_PARTS = ("image", "image_url", "input_image")
_MEDIA_COLUMNS = frozenset(("video", "videos", "audio"))
_MEDIA_FILE = re.compile(r"^data:|\.(?:png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)$", re.I)


def refuse_media(columns: Mapping[str, Any], where: str) -> None:
    """Refuse a row with video or sound: a model asked about what it cannot see learns to guess."""
    for name in _MEDIA_COLUMNS.intersection(columns):
        value = columns[name]
        for item in value if isinstance(value, list | tuple) else [value]:
            is_text = isinstance(item, str | int | float | None)
            if not is_text or (isinstance(item, str) and _MEDIA_FILE.search(item)):
                raise UsageError(
                    f"{where} has media in the column {name!r}, but Groupwise reads only text "
                    "and images. If the problem can do without it, remove or rename that column."
                )


def plain(value: Any) -> Any:
    """Return a copy of a cell in which each tuple, and each of a DataFrame's arrays, is a list."""
    if isinstance(value, str):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def as_word(text: str) -> str:
    """Return a role or a mark, however it was typed, in lower case with underscores."""
    return fold(normalize("NFKC", text).strip(" ."))


def is_turn(item: Any) -> bool:
    """Return whether the item is a message, rather than a record that has a role or a sender."""
    if not isinstance(item, Mapping) or item.keys().isdisjoint(("content", "value", *_CALL_KEYS)):
        return False
    return as_word(str(item.get("role") or item.get("from"))) in _ROLE_NAMES


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in IMAGE_PARTS if part.get("type") else part.get("image") is not None


def is_plain_result(message: Mapping[str, Any], content: Any) -> bool:
    """Return whether a message's content is a tool's own data, which only looks like parts."""
    role = message.get("role") or message.get("from")
    is_result = isinstance(role, str) and _ROLE_NAMES.get(as_word(role)) == "tool"
    return is_result and not _is_text(content)


def weight_of(message: Message) -> float:
    """Return how much a warm-up learns from a message: by default, only from the assistant's."""
    return float(message.get("weight", 1)) if message["role"] == "assistant" else 0.0


def as_weight(value: Any) -> float | None:
    """Return a number or a truth value, or a cell's text for one, as a weight, or else None."""
    if isinstance(value, str):
        value = from_cell(value.strip().lower())
    return float(value) if isinstance(value, int | float) and 0 <= value < math.inf else None


def to_messages(items: Sequence[Any], where: str = "") -> list[Message]:
    """Return the items as messages.

    `where` is the row's place, for errors. Leave it out for a row that has been read before: a
    fault that a resumed run tolerated then is not raised now.
    """
    items = plain(items) or [None]
    reader, messages = _TurnReader(where, _is_padded(items)), list[Message]()
    for turn in (turn for item in items for turn in _turns(item)):
        message = reader.message(turn)
        if messages and _is_same_turn(messages[-1], message):
            message = reader.joined(messages.pop(), message)
        messages.append(message)
    return list(map(reader.finished, messages))


def as_openai(message: Message) -> Message:
    """Return a message as OpenAI's API takes it: with no weight, and arguments as JSON text."""
    sent = {key: value for key, value in message.items() if key != "weight"}
    if calls := sent.get("tool_calls"):
        sent["tool_calls"] = list(map(with_json_arguments, calls))
    return sent


def _is_padded(items: Sequence[Any]) -> bool:
    """Return whether the turns may have come through Arrow, which gives all the same keys."""
    keys = {frozenset(item) for item in items if isinstance(item, dict)}
    return len(keys) == 1 and (len(items) == 1 or any(map(_has_null, items)))


def _has_null(item: Any) -> bool:
    return isinstance(item, dict) and None in item.values()


def _turns(item: Any) -> Iterator[dict[str, Any]]:
    """Yield an item's turns, each with a `role`. Most items are one turn."""
    given = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    kind, parts = given.get("type"), given.get("content")
    if "role" in given and isinstance(parts, list) and any(map(_is_result, parts)):  # Anthropic.
        for part in filter(_is_result, parts):
            result = {"role": "tool", "content": part.get("content") or ""}
            yield result | {"tool_call_id": part.get("tool_use_id")}
        if rest := [part for part in parts if not _is_result(part)]:
            yield given | {"content": rest}
    elif "role" in given:
        yield given
    elif "from" in given:  # ShareGPT.
        yield {"role": given.pop("from"), "content": given.pop("value", None)} | given
    elif kind == "function_call":  # This and the next two are items of OpenAI's Responses API.
        yield {"role": _CALL, "content": given}
    elif kind == "function_call_output":
        yield {"role": "tool", "content": given.get("output"), "tool_call_id": given.get("call_id")}
    elif kind == "reasoning":
        yield {"role": "assistant", "content": "", "thinking": parts or given.get("summary")}
    elif len(given) == 2 and {_ROLE_NAMES.get(key) for key in given} == {"user", "assistant"}:
        for role in sorted(given, key=lambda key: _ROLE_NAMES[key] != "user"):  # ms-swift's pairs.
            yield {"role": role, "content": given[role]}
    else:
        yield {}


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _is_same_turn(earlier: Message, later: Message) -> bool:
    """Return whether two messages are one turn: its thought, text and calls may come apart."""
    if earlier["role"] not in ("assistant", _CALL):
        return False
    is_unfinished = not (earlier["content"] or "tool_calls" in earlier)
    return later["role"] == _CALL or (later["role"] == "assistant" and is_unfinished)


class _TurnReader:
    """Reads the turns of one conversation."""

    def __init__(self, where: str, is_padded: bool) -> None:
        self._where, self._is_first_reading = where or "A row", bool(where)
        self._is_padded = is_padded

    def message(self, turn: dict[str, Any]) -> Message:
        role, content = turn.get("role"), turn.get("content", turn.get("refusal"))
        if isinstance(role, str):
            role = _ROLE_NAMES.get(as_word(role), role)
        thought = next(filter(None, map(turn.get, _THOUGHT_KEYS)), "")
        thought, calls = self._text(thought), list[ToolCall]()
        if role == _CALL:
            thought, content, calls = self._calling(content, thought)
        elif role == "tool" and content is not None and not _is_text(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        elif isinstance(content, list):
            if role == "assistant" and any(map(is_image_part, content)):
                raise in_reply(self._where)
            thought, content, calls = self._parts(content, thought)
        if not calls:  # Some exports have each call twice, in the old form and the new.
            calls = self._calls(next(filter(None, map(turn.get, _CALL_KEYS)), []))
        if content is None and (calls or thought):
            content = ""
        if not (isinstance(role, str) and isinstance(content, str)):
            raise UsageError(
                f'{self._where}: each message needs a "role" and a "content" that are text.'
            )
        if turn.get("channel") == "analysis" and role == "assistant":  # gpt-oss's thought.
            thought, content = thought + content, ""
        message = {k: v for k, v in turn.items() if v is not None and k not in _READ_KEYS}
        message |= {"role": role, "content": content}
        message |= {"reasoning_content": thought} if thought else {}
        message |= {"tool_calls": calls} if calls else {}
        return message | ({} if (weight := self._weight(turn)) is None else {"weight": weight})

    def joined(self, earlier: Message, later: Message) -> Message:
        """Return two parts of one turn as one message."""
        if "weight" in later and later["weight"] != earlier.get("weight", 1):
            self._refuse_spans()
        # As in ms-swift, the first call's weight covers later calls, but the text's covers none.
        if earlier["role"] != _CALL and earlier.get("weight", 1) != later.get("weight", 1):
            self._refuse_spans()
        message = earlier | later
        for key in ("content", "reasoning_content", "tool_calls"):
            if key in earlier and key in later:
                message[key] = earlier[key] + later[key]
        return message

    def finished(self, message: Message) -> Message:
        """Return a whole turn with its usual role, and with no weight if that is the default."""
        message["role"] = role = "assistant" if message["role"] == _CALL else message["role"]
        weight = message.pop("weight", None)
        if role == "assistant" and weight not in (None, 1):
            message["weight"] = weight
        elif role != "assistant" and weight:
            self._refuse(
                "weight",
                f"gives a {role} turn the weight {weight:g}, but only the assistant's turns are "
                "learned. Make it 0, or remove it.",
            )
        for function in (call["function"] for call in message.get("tool_calls", ())):
            if weight != 0 and not isinstance(function["arguments"], dict):
                self._refuse(
                    "call",
                    f"calls {function['name']} with {function['arguments']!r:.60}, which is not a "
                    "JSON object. Correct it or, if the mistake is meant, give the turn weight 0.",
                )
        return message

    def _calling(self, content: Any, thought: str) -> tuple[str, str, list[ToolCall]]:
        """Return the thought, text and calls of a turn that is a call.

        LLaMA-Factory allows a thought before the JSON, and tags around it.
        """
        text = ""
        if isinstance(content, str):
            if content.lstrip().startswith("<think>"):
                before, _, content = content.partition("</think>")
                thought += before.strip().removeprefix("<think>").strip()
            if tagged := _TAGGED_CALLS.findall(content):
                text, content = _TAGGED_CALLS.sub("", content).strip(), list(map(str.strip, tagged))
        calls = self._calls(content)
        return thought, text if calls else str(content), calls

    def _calls(self, value: Any) -> list[ToolCall]:
        if (calls := to_calls(value, is_padded=self._is_padded)) is None:
            self._refuse(
                "call",
                f'has the tool call {value!r:.60}. Write it as JSON, with "name" and "arguments".',
            )
        return calls or []

    def _parts(self, parts: Sequence[Any], thought: str) -> tuple[str, str, list[ToolCall]]:
        """Return the thought, text and calls in a content that is a list of parts."""
        text, calls = "", list[ToolCall]()
        for part in parts:
            members = part if isinstance(part, dict) else {}
            if self._weight(members) is not None:
                self._refuse_spans()
            if (kind := members.get("type")) in _CALL_PARTS:
                calls += self._calls(members.get("value") or members.get(kind) or part)
            elif kind in _THOUGHT_PARTS:
                thought += self._text(members.get(kind) or _part_text(part))
            elif is_image_part(part):
                is_read = isinstance(part.get("image"), RowImage)
                text += str(part["image"]) if is_read else PLACEHOLDER
            elif (piece := _part_text(part)) is not None:
                text += piece
            else:
                raise UsageError(
                    f"{self._where} has a part of the type {kind or type(part).__name__!r:.40}, "
                    "but Groupwise reads only text and images. Remove that part, or the row."
                )
        return thought, text, calls

    def _text(self, thought: Any) -> str:
        """Return a thought, which may be a list of parts, as text."""
        if isinstance(thought, list):
            return "".join(self._parts(thought, "")[:2])
        if not isinstance(thought, str | None):
            self._refuse("thought", f"has the thought {thought!r:.40}. Write it as text.")
        return thought if isinstance(thought, str) else ""

    def _weight(self, turn: Mapping[str, Any]) -> float | None:
        """Return the product of the turn's weights, or None if it gives none."""
        if any(map(turn.get, _SPAN_KEYS)):
            self._refuse_spans()
        factors = []
        for key in (*_WEIGHT_KEYS, "masked"):
            if (value := turn.get(key)) is None:
                continue
            if (factor := as_weight(value)) is None:
                self._refuse(
                    "weight",
                    f"has a turn whose {key} is {value!r:.40}. Write true, false or a number "
                    "from 0 up.",
                )
            else:
                factors.append(float(not factor) if key == "masked" else factor)
        return math.prod(factors) if factors else None

    def _refuse_spans(self) -> None:
        self._refuse(
            "weight",
            "weights the parts of a turn separately, but a turn is learned as a whole. Give the "
            "turn one weight, or give its text and its calls the same.",
        )

    def _refuse(self, kind: str, fault: str) -> None:
        if self._is_first_reading:
            refuse(kind, f"{self._where} {fault}")


def _is_text(result: Any) -> bool:
    """Return whether a tool's result is text or content parts, rather than data of its own."""
    if isinstance(result, list) and result:
        kinds = [part.get("type") if isinstance(part, dict) else None for part in result]
        return all(str(kind).endswith(("text", "image", "image_url")) for kind in kinds)
    return isinstance(result, str)


def _part_text(part: Any) -> str | None:
    if isinstance(part, dict):
        has_text_value = part.get("type") in ("text", *_THOUGHT_PARTS)
        keys = ("text", "refusal", *("value", "content") * has_text_value)
        part = next((part[key] for key in keys if part.get(key) is not None), None)
    return part if isinstance(part, str) else None
