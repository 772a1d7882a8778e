"""A tool's result, in the form that each reader gets: the model, a reward and the logs.

A tool's message has the text that the model read as its `content`, so it can be shown, rendered or
learned from like any other message. Where rewards are to see something else, that is its `result`.
In the text, an image stands as its tag.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import PIL.Image
from pydantic_core import to_jsonable_python

from groupwise.data.messages import IMAGE_PARTS
from groupwise.system.secrets import redact, redactor
from groupwise.types import Image, Message

ReadImage = Callable[[Mapping[str, Any]], Image | None]
"""Returns the image in a content part, or None if the model is not to see it."""
Piece = str | Image

_MEDIA = (*IMAGE_PARTS, "audio", "input_audio", "video")
_PART_METADATA = {"annotations", "cache_control", "_meta", "mimeType"}


def result_message(name: str, result: Any, limit: int, read_image: ReadImage) -> Message:
    """Return the message that answers a call. The model reads at most `limit` characters of it."""
    pieces = _redacted(_pieces(result, read_image))
    message: Message = {"role": "tool", "name": name, "content": _shortened(pieces, limit)}
    if _characters(pieces) > limit:
        message |= {"result": _written(pieces), "shortened": True}
    if isinstance(listed := _as_parts(result) or result, list):
        message["result"] = _copied(listed)  # An environment may go on to change its own list.
    return message


def user_message(said: Any, limit: int, read_image: ReadImage) -> Message:
    """Return what an environment's `user_turn` said as a message. Rewards get its images too."""
    pieces = _redacted(_pieces(said, read_image))
    message: Message = {"role": "user", "content": _shortened(pieces, limit)}
    has_images = any(isinstance(piece, Image) for piece in pieces)
    return message | {"result": _copied(_as_parts(said))} if has_images else message


def as_text(result: Any, read_image: ReadImage) -> str:
    """Return a result as valid text: its `str`, or else its content parts' text and tags."""
    return _written(_pieces(result, read_image))


def _pieces(result: Any, read_image: ReadImage) -> list[Piece]:
    """Return a result's images, and the runs of text between them."""

    def read(part: Mapping[str, Any]) -> Piece:
        if part["type"] in IMAGE_PARTS:
            return read_image(part) or "[image]"
        return str(part.get("text", f"[{part['type']}]"))

    pieces = list[Piece]()
    for kind, run in groupby(list(map(read, _as_parts(result))) or [str(result)], type):
        alike = list(run)
        pieces += alike if kind is Image else [_written(alike).encode(errors="replace").decode()]
    return pieces


def _redacted(pieces: Sequence[Piece]) -> list[Piece]:
    """The model would learn a key, and servers would be sent it."""
    return [redact(piece) if isinstance(piece, str) else piece for piece in pieces]


def _written(pieces: Iterable[Piece]) -> str:
    return "".join(piece if isinstance(piece, str) else piece.tag for piece in pieces)


def _characters(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) for piece in pieces if isinstance(piece, str))


def _shortened(pieces: Sequence[Piece], limit: int) -> str:
    """Return the pieces without the middle of their text, if that has over `limit` characters.

    Every image stays, and counts for no character.
    """
    if (extra := _characters(pieces) - limit) <= 0:
        return _written(pieces)
    kept, cut = list[Piece](), limit // 2  # Where the cut begins, from the start of each text.
    for piece in pieces:
        if isinstance(piece, Image):
            kept.append(piece)
            continue
        note = f"[{extra:,} characters left out]" if 0 <= cut < len(piece) else ""
        kept.append(piece[: max(0, cut)] + note + piece[max(0, cut + extra) :])
        cut -= len(piece)
    return _written(kept)


def for_reward(message: Message) -> Message:
    """Return a copy of a message as TRL gives it: a result is whole, and a list is still a list."""
    copied: Message = _copied(message)
    copied.pop("shortened", None)
    if "result" in copied:
        copied["content"] = copied.pop("result")
    return copied


def for_log(message: Message) -> Message:
    """Return a message for JSON. A shortened result or one with media is left out, as huge."""
    logged = {key: value for key, value in message.items() if key != "result"}
    has_media = any(part["type"] in _MEDIA for part in _as_parts(message.get("result")))
    if "result" in message and "shortened" not in message and not has_media:
        with suppress(ValueError, TypeError):  # Its text is there in any case.
            logged["result"] = to_jsonable_python(message["result"], fallback=_plain)
    return logged


def _as_parts(result: Any) -> list[dict[str, Any]]:
    """Return a result as content parts, or an empty list if it is anything else.

    A PIL image is a part, by itself or in a list or a tuple, where any text beside it is one too.
    """
    items = list(result) if isinstance(result, list | tuple) else [result]
    if any(isinstance(item, PIL.Image.Image) for item in items):
        items = list(map(_as_part, items))
    if not all(map(_is_part, items)):
        return []
    return items if isinstance(result, list) or any(p["type"] in IMAGE_PARTS for p in items) else []


def _as_part(item: Any) -> Any:
    if isinstance(item, PIL.Image.Image):
        return {"type": "image", "image": item}
    return {"type": "text", "text": item} if isinstance(item, str) else item


def _is_part(item: Any) -> bool:
    """Return whether this is a content part, and not a record that happens to have a `type`."""
    if not isinstance(item, dict) or not isinstance(kind := item.get("type"), str):
        return False
    keys = item.keys() - _PART_METADATA - {"type"}
    if kind in ("text", "input_text"):
        return keys == {"text"} and isinstance(item["text"], str)
    if kind == "input_image":
        return keys - {"detail"} == {"image_url"}
    if kind == "image" and keys == {"source"}:  # Anthropic's.
        return isinstance(item["source"], dict)
    return kind in _MEDIA and (keys == {kind} or (keys == {"data"} and "mimeType" in item))


def _copied(value: Any) -> Any:
    """Return a copy of nested lists, tuples, dictionaries and pictures, without secrets.

    Other objects are shared, since some, such as SQLite's rows, cannot be copied.
    """
    redacted = redactor()

    def copy(item: Any) -> Any:
        if type(item) is dict:
            return {key: copy(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(copy, item))
        if type(item) is tuple:
            return tuple(map(copy, item))
        if isinstance(item, PIL.Image.Image):
            return item.copy()
        return redacted(item) if type(item) is str else item

    return copy(value)


def _plain(item: Any) -> Any:
    return item.tolist() if hasattr(item, "tolist") else str(item)
