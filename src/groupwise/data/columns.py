"""What a row's columns are called, and the user's own names for them."""

import ast
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import lru_cache
from typing import Any

from groupwise.data.images.row_image import RowImage, with_each_image
from groupwise.errors import UsageError, suggestion

Row = tuple[str, Any]
"""A row's place, such as "data.csv, line 3", for messages, and the row itself."""

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
PARTS_COLUMN = "answer_parts"
"""Holds a list of which a right reply gives every member."""
ACCEPTED_COLUMNS = ("accepted_answers", "acceptable_answers", "golden_answers", "answer_aliases")
"""Each holds a list of which a right reply gives any one member."""
ANSWER_COLUMNS = (
    *(PARTS_COLUMN, "answer", "final_answer", "ground_truth", "gold"),
    *(*ACCEPTED_COLUMNS, "solution"),
)
CONVERSATION_COLUMNS = ("conversations", "conversation")
IMAGE_COLUMNS = ("images", "image")
LOOKAHEAD_ROWS = 10_000
"""How many rows are read together, where the others may explain one."""
HIDDEN = "hidden_"
"""Starts a name in `columns` that only keeps a column out of the prompt, so a row may lack it."""
MISSING: Any = object()


class ClassIndex(int):
    """A value of a `datasets` ClassLabel column. To a reward function it is still a number."""

    name: str


def class_index(value: int, name: str) -> ClassIndex:
    index = ClassIndex(value)
    index.name = name
    return index


class Resolved:
    """An answer that the rest of its column explains, such as 1,125 among decimal commas.

    To a reward function it is still the value that was written.
    """

    meaning: str


class _ResolvedText(Resolved, str): ...


class _ResolvedInteger(Resolved, int): ...


class _ResolvedFloat(Resolved, float): ...


def with_meaning(value: Any, meaning: str) -> Resolved:
    resolved: Resolved
    if isinstance(value, str):
        resolved = _ResolvedText(value)
    else:
        resolved = _ResolvedFloat(value) if isinstance(value, float) else _ResolvedInteger(value)
    resolved.meaning = meaning
    return resolved


def _meant(value: Any) -> Any:
    return value.meaning if isinstance(value, Resolved) else value


def with_class_names(rows: Iterable[Any], names: Mapping[str, Sequence[str]]) -> Iterator[Any]:
    """Yield the rows, with each ClassLabel value as a `ClassIndex` that knows its name.

    `names` has the classes of each such column. An index outside them, such as -1, is unlabelled.
    """
    for row in rows:
        for column, classes in names.items():
            if type(value := row.get(column)) is int:
                row[column] = class_index(
                    value, classes[value] if 0 <= value < len(classes) else ""
                )
        yield row


def portable(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row to write to a file.

    Each `ClassIndex` and `Resolved` value is spelled out, and each image is an absolute path or a
    data URL.
    """
    spelled_out = {
        name: value.name or None if isinstance(value, ClassIndex) else _meant(value)
        for name, value in columns.items()
    }
    row: dict[str, Any] = with_each_image(spelled_out, RowImage.stored)
    return row


def numbered(name: str, rows: Iterable[Any]) -> Iterator[Row]:
    """Pair each row with its place, as "NAME, row 3"."""
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def rows_of_columns(columns: Mapping[str, Any], source: str) -> list[dict[str, Any]]:
    """Return the rows of a table that is given as a list for each column."""
    lengths = {
        name: len(column)
        if isinstance(column, Sized) and not isinstance(column, str)
        else "no list"
        for name, column in columns.items()
    }
    if len(set(lengths.values())) > 1 or "no list" in lengths.values():
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise UsageError(f"{source} needs as many values in each column, but {found}.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@lru_cache(maxsize=4096, typed=True)
def fold(name: Any) -> str:
    """Return a column's name in lower case with underscores: "Final answer" is final_answer."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def find_column(columns: Mapping[str, Any], names: Sequence[str]) -> tuple[str | None, Any]:
    """Return the first of `names` that has a value, in any spelling, and that value."""
    for name, key in _keys(tuple(columns), tuple(names)):
        if (value := columns[key]) is not None:
            return name, value
    return None, None


def find_filled(columns: Mapping[str, Any], names: Sequence[str]) -> tuple[str | None, Any]:
    """As `find_column`, but pass over "" and NaN, which stand for a table's empty cell."""
    for name, key in _keys(tuple(columns), tuple(names)):
        value = columns[key]
        if isinstance(value, Resolved) or not _is_blank(value):
            return name, value
    return None, None


def present(columns: Mapping[str, Any], names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return each of `names` that the row has, with the row's own spelling of it."""
    return _keys(tuple(columns), names)


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


@lru_cache(maxsize=1024)
def _keys(columns: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str]]:
    folded = {fold(key): key for key in columns}
    return [(name, folded[name]) for name in names if name in folded]


def answer_column(columns: Mapping[str, Any]) -> tuple[str | None, Any]:
    """Return the name and value of the answer: in a usual column, or ARC's, SQuAD's or verl's."""
    name, value = find_filled(columns, (*ANSWER_COLUMNS, "answerkey"))
    if name is None and isinstance(listed := find_column(columns, ("answers",))[1], list | dict):
        name, value = "answers", listed
    nested = lookup(columns, "reward_model.ground_truth") if name in (None, "solution") else None
    if nested is MISSING or _is_blank(nested):
        return name, as_builtin(_meant(value))
    return "ground_truth", as_builtin(nested)


def as_builtin(value: Any) -> Any:
    """Return a NumPy array, as in a DataFrame's cell, as a list, and all else as it is."""
    return value.tolist() if getattr(value, "ndim", 0) else value


def lookup(value: Any, name: str) -> Any:
    """Return a column or a dotted part of one, as in extra_info.tests.0, or else `MISSING`."""
    head, _, rest = name.partition(".")
    if isinstance(value, list) and head.isdecimal() and int(head) < len(value):
        return lookup(value[int(head)], rest) if rest else value[int(head)]
    if not isinstance(value, Mapping):
        return MISSING
    for _, key in _keys(tuple(value), (fold(name),)):
        return value[key]
    inner = lookup(value, head) if rest else MISSING
    return inner if inner is None else lookup(inner, rest)


def from_cell(text: str) -> Any:
    """Return the value in a cell's text, which is JSON or as pandas writes it, or else None."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return None


def describe_columns(columns: Mapping[str, Any]) -> list[str]:
    """Return the columns' names for a message, with an object's members as name.member."""
    return [
        dotted
        for name, value in columns.items()
        for dotted in (
            [f"{name}.{key}" for key in value] if isinstance(value, dict) else [str(name)]
        )
    ]


def known_names(mapping: Mapping[str, str]) -> frozenset[str]:
    """The folded names of the columns that Groupwise itself reads."""
    mapped = map(fold, mapping.values())
    return frozenset({*PROMPT_COLUMNS, *ANSWER_COLUMNS, "system", "completion", *mapped})


def remap(row: Row, mapping: Mapping[str, str]) -> Row:
    """The row with each of the user's columns also under the name that `mapping` gives it."""
    where, columns = row
    if not mapping:
        return row
    if not isinstance(columns, Mapping):
        raise UsageError(f"{where} has no columns to map. Leave columns unset.")
    added = {}
    for name, theirs in mapping.items():
        if (value := lookup(columns, theirs)) is MISSING:
            if name.startswith(HIDDEN):
                continue
            present = describe_columns(columns)
            raise UsageError(
                f"{where} has no column {theirs!r}; its columns are: {', '.join(present)}."
                f"{suggestion(theirs, present) or ' Correct the columns option.'}"
            )
        # Left blank, it would give way to another column with one of the usual names.
        added[name] = with_meaning(value or "", "") if _is_blank(value) else value
    replaced = set(map(fold, added))
    return where, {k: v for k, v in columns.items() if fold(k) not in replaced} | added
