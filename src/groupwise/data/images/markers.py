"""Put the tags of a row's `image` or `images` column where its text marks their places."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from groupwise.data.ambiguity import refuse
from groupwise.data.columns import HIDDEN, IMAGE_COLUMNS, find_column, present
from groupwise.data.images.row_image import images_in
from groupwise.errors import UsageError
from groupwise.types import IMAGE_TAG, Image, Message

MARKER = "<image>"
"""Marks an image's place in a row that has an image column. In any other row it is only text."""
PLACEHOLDER = "<image:?>"
"""Stands for a message's image part that leaves the image to that column."""

_MARKS = re.compile(f"{IMAGE_TAG.pattern}|{MARKER}")


def image_keys(columns: Mapping[str, Any]) -> list[str]:
    """Return the row's keys for `image` and `images`, but for any that the user has hidden."""
    keys = present(columns, IMAGE_COLUMNS)
    return [key for name, key in keys if f"{HIDDEN}{name}" not in columns]


def column_tags(columns: Mapping[str, Any]) -> list[str] | None:
    """Return the tags of the row's image column: none if that is blank, and None if it has none."""
    if not (keys := image_keys(columns)):
        return None
    for key in keys:
        if images := images_in(columns[key]):
            return list(map(str, images))
    return None if any(is_plain_text(columns[key]) for key in keys) else []


def is_plain_text(cell: Any) -> bool:
    """Return whether an image column's cell, once read, holds words such as a Docker image's."""
    items = cell if isinstance(cell, list | tuple) else [cell]
    return any(isinstance(item, str) and item.strip() not in ("", "[]") for item in items)


def placed(turns: list[Message], columns: Mapping[str, Any], where: str) -> list[Message]:
    """Return the turns with the column's images at their marks, or before the user's first words.

    A mismatch is refused at a row's first reading, which is the one with a `where`.
    """
    tags = column_tags(columns)
    if tags is None and not any(PLACEHOLDER in turn["content"] for turn in turns):
        return turns
    asked = "".join(turn["content"] for turn in turns if turn["role"] != "assistant")
    mark = PLACEHOLDER if PLACEHOLDER in asked else MARKER
    if mark == MARKER and (tags is None or (tags and all(tag in asked for tag in tags))):
        return turns
    tags = tags or []
    if asked.count(mark) == len(tags):
        waiting = iter(tags)
        return [
            turn | {"content": re.sub(re.escape(mark), lambda _: next(waiting), turn["content"])}
            if turn["role"] != "assistant"
            else turn
            for turn in turns
        ]
    if not where:
        return turns
    if mark in asked:
        _refuse_mismatch(where, asked.count(mark), len(tags), mark)
        return turns
    if IMAGE_TAG.search(asked):
        raise UsageError(
            f"{where} has images in its messages, and others in its image column with no place "
            f"among them. Mark each one's place with {MARKER}, or remove the column."
        )
    is_sampled = find_column(columns, ("finish_reason",))[0]
    if not is_sampled and any(MARKER in turn["content"] for turn in turns):
        raise in_reply(where)
    first = next((n for n, turn in enumerate(turns) if turn["role"] == "user"), None)
    if first is None:
        raise UsageError(f"{where} has an image, but no user's turn to show it in. Add one.")
    opened = turns[first] | {"content": "".join(tags) + turns[first]["content"]}
    return [*turns[:first], opened, *turns[first + 1 :]]


def at_marks(pieces: Sequence[str], asked: str, where: str) -> tuple[str, ...]:
    """Return a `prompt_template`'s pieces, with the question's images at any marks in them."""
    tags, marks = IMAGE_TAG.findall(asked), sum(piece.count(MARKER) for piece in pieces)
    if marks and marks != len(tags):
        _refuse_mismatch(f"With prompt_template, {where}", marks, len(tags), MARKER)
    waiting = iter(tags)
    return tuple(re.sub(MARKER, lambda _: next(waiting, MARKER), piece) for piece in pieces)


def within_template(asked: str, pieces: Sequence[str], where: str) -> str:
    """Return a question between a template's pieces, which take the images that they name or mark.

    A question with no image, such as a follow-up in a chat, leaves the marks empty.
    """
    if IMAGE_TAG.search(asked):
        pieces = at_marks(pieces, asked, where)
    else:
        pieces = [piece.replace(MARKER, "") for piece in pieces]
    return without_images_of("".join(pieces), asked).join(pieces)


def without_images_of(shown: str, text: str) -> str:
    """Return a text without the images that the model is already shown elsewhere."""
    return IMAGE_TAG.sub(lambda tag: "" if tag[0] in shown else tag[0], text)


def with_images_of(asked: str, rewritten: str) -> str:
    """Return a text that takes the place of a question, led by any image that it would lose."""
    return "".join(tag for tag in IMAGE_TAG.findall(asked) if tag not in rewritten) + rewritten


def words_of(text: str) -> str:
    """Return a text without its images, or the marks of their places."""
    return _MARKS.sub("", text)


def standing_in(text: str, images: Sequence[Image]) -> tuple[Image, ...]:
    """Return those of the images whose tags stand in the text, each once."""
    return tuple(image for image in dict.fromkeys(images) if image.tag in text)


def in_reply(where: str) -> UsageError:
    return UsageError(
        f"{where} has an image in an assistant's turn, but a model writes only text. Move the "
        "image to a user's turn."
    )


def _refuse_mismatch(where: str, marks: int, images: int, mark: str) -> None:
    places = f"{marks} {MARKER}" if mark == MARKER else f"{marks} empty image part"
    places += " marker" * (mark == MARKER) + "s" * (marks != 1)
    fault = (
        f"{where} has {places}, but {images} image{'s' * (images != 1)}. Give one for each place, "
        "in the column image or images, or name yours as in --columns image=NAME."
    )
    if images or mark == PLACEHOLDER:
        raise UsageError(fault)
    refuse("image markers", f"{fault} If it is only text, add {HIDDEN}image=image to columns.")
