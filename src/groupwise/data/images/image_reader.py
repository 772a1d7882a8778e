"""Find the images in rows, check them, and leave a `RowImage` in the place of each."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from groupwise.data.columns import (
    CONVERSATION_COLUMNS,
    HIDDEN,
    PROMPT_COLUMNS,
    Row,
    fold,
    from_cell,
    lookup,
    present,
)
from groupwise.data.images.markers import image_keys, is_plain_text
from groupwise.data.images.payloads import Origin, is_image_text, payload_of, row_image
from groupwise.data.images.row_image import RowImage, images_in, substituted
from groupwise.data.messages import JSON_OBJECTS, is_image_part, is_plain_result
from groupwise.errors import UsageError
from groupwise.system.images import BadImage

MOST_THREADS = 8
ROWS_AHEAD = 32
"""How many rows may wait for their images to be read. Each may hold those images' bytes."""

_WHOLE = ("messages", *CONVERSATION_COLUMNS, "history")
"""These may hold their turns as JSON text. A reply's text is never searched for paths."""
TURN_COLUMNS = (
    *dict.fromkeys((*PROMPT_COLUMNS, *_WHOLE)),
    *("input", "observed_prompt", "completion", "response"),
    *("chosen", "chosen_messages", "preferred_output", "rejected"),
)
"""The columns that may hold messages."""

Read = Callable[[Any], Any]
"""Returns the `RowImage` for whatever a row gives as an image."""


class UnusableImage(UsageError):
    """A row's image cannot be read. The message names both."""


class ImageReader:
    """`mapping` is the `columns` option, by which a row has one image under two names."""

    def __init__(self, origin: Origin, mapping: Mapping[str, str]) -> None:
        self._origin, self._mapping = origin, mapping

    def rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows in order, while threads read the images of the next few."""
        text_cells: dict[str, str] = {}
        image_columns: set[str] = set()
        for where, row in self._read_ahead(rows):
            for key in image_keys(row) if isinstance(row, dict) else ():
                if is_plain_text(row[key]):
                    text_cells.setdefault(key, f"{where} has {row[key]!r:.100} as its {key}")
                elif key not in image_columns and images_in(row[key]):
                    image_columns.add(key)
                if key in text_cells and key in image_columns:
                    raise UnusableImage(
                        f"{text_cells[key]}, which is no image, though other rows have one there. "
                        "Correct its path, or leave it blank."
                    )
            yield where, row

    def _read_ahead(self, rows: Iterable[Row]) -> Iterator[Row]:
        waiting: deque[tuple[str, Future[Any]]] = deque()
        pool = ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1))
        try:
            for where, row in rows:
                if not waiting and not _may_have_images(row):
                    yield where, row
                    continue
                waiting.append((where, pool.submit(self.row, row, where)))
                if len(waiting) > ROWS_AHEAD:
                    earliest, read = waiting.popleft()
                    yield earliest, read.result()
            yield from ((where, read.result()) for where, read in waiting)
        finally:
            pool.shutdown(cancel_futures=True)

    def row(self, row: Any, where: str) -> Any:
        """Return a row with its images read. One that has none is returned as it is."""

        def read(given: Any, remedy: str = "") -> RowImage:
            payload, is_object = payload_of(given)
            try:
                return row_image(payload, is_object, self._origin)
            except BadImage as error:
                is_named = isinstance(payload, str | os.PathLike)
                name = f"the image {str(payload)!r:.200}" if is_named else "an embedded image"
                raise UnusableImage(f"{where}: {name} {error}{remedy}") from error

        if not isinstance(row, Mapping):
            return _in_turns(row, read)
        cells = {key: self._cell(row[key], key, read) for key in image_keys(row)}
        if len({tuple(images) for cell in cells.values() if (images := images_in(cell))}) > 1:
            raise UnusableImage(
                f"{where} has different images in the columns image and images. Join them in one, "
                f"or add {HIDDEN}image=image to columns."
            )
        changed = {key: cell for key, cell in cells.items() if cell is not row[key]}
        changed |= _conversations(row, read)
        return {**row, **self._copies(row, changed), **changed} if changed else row

    def _cell(self, cell: Any, key: str, read: Callable[[Any, str], RowImage]) -> Any:
        """Return an image column's cell as an image or a list of them, if it holds any."""
        value = cell
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
            value = from_cell(cell.strip()) or cell
        items = _as_list(value)
        given = [item for item in (items or [value]) if not _is_empty(item)]
        folder = self._origin.folder
        if all(isinstance(x, str | int | float) and not is_image_text(x, folder) for x in given):
            return cell
        remedy = f" Or, to hide that column, add {HIDDEN}{fold(key)}={fold(key)} to columns."
        images = [read(item, remedy) for item in given]
        return images if items else images[0]

    def _copies(self, row: Mapping[str, Any], changed: Mapping[str, Any]) -> dict[str, Any]:
        """Return the other columns that hold the same images, so that those are read too."""
        copies: dict[str, Any] = {}
        for key, new in changed.items():
            old = row[key]
            if (theirs := self._mapping.get(key)) and lookup(row, theirs) is old:
                names = (fold(theirs), fold(theirs.partition(".")[0]))
                copies |= {own: _swapped(row[own], old, new) for _, own in present(row, names)}
            # A file that Groupwise wrote has both columns, and may be read without the mapping.
            if type(old) in (str, list, dict) and any(one.is_object for one in images_in(new)):
                alike = (own for own, value in row.items() if type(value) is type(old))
                copies |= {own: new for own in alike if own != key and _are_equal(row[own], old)}
        return copies


def _may_have_images(row: Any) -> bool:
    if not isinstance(row, dict | Mapping):
        return _in_turns(row, _unread) is not row
    return bool(image_keys(row) or _conversations(row, _unread))


def _unread(_: Any) -> None:
    """The `Read` for learning only whether there is an image."""


def _conversations(row: Mapping[str, Any], read: Read) -> dict[str, Any]:
    """Return each column whose messages have images, with those read."""
    changed = {}
    for name, key in present(row, TURN_COLUMNS):
        if isinstance(turns := row[key], str):
            if not (name in _WHOLE and "image" in turns and JSON_OBJECTS.match(turns)):
                continue
            turns = from_cell(turns.strip())
        if (with_images := _in_turns(turns, read)) is not turns:
            changed[key] = with_images
    return changed


def _in_turns(value: Any, read: Read, *, are_parts: bool = False) -> Any:
    """Return messages, a message or its parts with the images read, or the same object if none."""
    if isinstance(value, dict):
        if are_parts and is_image_part(value):
            has_image = payload_of(value)[0] is not None
            return {"type": "image", "image": read(value)} if has_image else value
        return _in_message(value, read)
    if items := _as_list(value):
        after = [_in_turns(item, read, are_parts=are_parts) for item in items]
        if any(new is not old for new, old in zip(after, items, strict=True)):
            return after
    return value


def _in_message(message: dict[str, Any], read: Read) -> dict[str, Any]:
    changed = {}
    for key in ("messages", "content", "value", "output"):
        inner = message.get(key)
        if isinstance(inner, str | dict | None) or is_plain_result(message, _as_list(inner)):
            continue
        if (after := _in_turns(inner, read, are_parts=key != "messages")) is not inner:
            changed[key] = after
    if "role" in message and (beside := _as_list(message.get("images"))):  # As Ollama takes them.
        content = changed.get("content", message.get("content"))
        parts = _as_list(content) or [{"type": "text", "text": content or ""}]
        changed["content"] = [*({"type": "image", "image": read(x)} for x in beside), *parts]
        message = {key: value for key, value in message.items() if key != "images"}
    return message | changed if changed else message


def _as_list(value: Any) -> list[Any]:
    """Return the items of a list, a tuple or a DataFrame's array. Anything else has none."""
    is_array = getattr(value, "ndim", 0) == 1 and hasattr(value, "tolist")
    return list(value) if is_array or isinstance(value, list | tuple) else []


def _is_empty(item: Any) -> bool:
    if isinstance(item, Mapping):
        return all(map(_is_empty, item.values()))
    if isinstance(item, str | bytes):
        return not item.strip()
    if isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 1:
        return not len(item)
    return item is None or (isinstance(item, float) and math.isnan(item))


def _swapped(value: Any, old: Any, new: Any) -> Any:
    return substituted(value, lambda item: new if item is old else item)


def _are_equal(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except ValueError:  # One holds an array.
        return False
