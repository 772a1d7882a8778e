"""Rows from JSONL, and from a JSON document that holds them as a list or by column."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from groupwise.data.columns import Row, fold, numbered, rows_of_columns
from groupwise.data.formats import limits
from groupwise.errors import UsageError


def json_rows(
    head: str, lines: Iterable[str], path: Path, suffix: str, names: Collection[str]
) -> Iterator[Row]:
    """Yield the rows of JSONL, or of a JSON document.

    `names` are the known columns, by which a row is told from an object that wraps the rows.
    """
    if _is_document(head, suffix):
        yield from numbered(str(path), _unwrap(_parse("".join(lines), path, 1), path, names))
        return
    name = str(path)
    for number, line in enumerate(lines, 1):
        if len(line) > limits.MAX_ROW_CHARACTERS and limits.EMBEDDED_IMAGE not in line:
            raise limits.too_large(f"{name}, line {number}")
        if line := line.removeprefix("\ufeff").strip():
            yield f"{name}, line {number}", _parse(line, path, number)


def _is_document(text: str, suffix: str) -> bool:
    """Whether the text is one JSON value, rather than one on each line."""
    first, _, rest = text.strip().partition("\n")
    if not rest:
        return suffix == ".json" or bool(re.match(r"\[\s*[{\]]", first))
    # A document's first line leaves a bracket open. A row that is merely broken seldom does so.
    brackets = re.sub(r'"(?:[^"\\]|\\.)*+"', "", first)
    opens = sum(map(brackets.count, "[{")) > sum(map(brackets.count, "]}"))
    return opens and (first.startswith("[") or first.rstrip().endswith(("[", "{", ",")))


def _unwrap(document: Any, path: Path, names: Collection[str]) -> list[Any]:
    """Return a document's rows: its list, its columns, the one list in it, or the document."""
    if isinstance(document, dict) and (rows := _from_frame(document, path, names)) is not None:
        return rows
    if isinstance(document, list):
        return [document] if _is_chat(document) and not _is_row(document[0], names) else document
    if (
        not isinstance(document, dict)
        or _is_row(document, names)
        or _is_chat(document.get("conversations"))
    ):
        return [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if len(lists) > 1:
        raise UsageError(
            f"{path} holds several lists: {', '.join(lists)}. Save each in a file of its own."
        )
    return next(iter(lists.values()), [document])


def _from_frame(document: dict[str, Any], path: Path, names: Collection[str]) -> list[Any] | None:
    """Return the rows of a table as pandas and `datasets` lay one out, or None for anything else.

    Those are pandas' orients "split", "index" and "columns", and a list for each column.
    """
    values = list(document.values())
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        header, lines = document["columns"], document["data"]
        if _are_all(list, [header, lines]) and _are_all(list, lines):
            if any(len(line) != len(header) for line in lines):
                raise UsageError(f"{path} has a row that does not fit its {len(header)} columns.")
            return [dict(zip(map(str, header), line, strict=True)) for line in lines]
    if not _is_row(document, names):
        is_indexed = _are_all(dict, values) and all(map(str.isdecimal, document))
        return values if is_indexed else None
    if _are_all(dict, values) and len({frozenset(column) for column in values}) == 1:
        return [{name: column[key] for name, column in document.items()} for key in values[0]]
    if _are_all(list, values) and not any(map(_is_chat, values)):
        return rows_of_columns(document, str(path))
    return None


def _are_all(kind: type, items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, kind) for item in items)


def _is_chat(items: Any) -> bool:
    is_list = isinstance(items, list) and bool(items)
    return is_list and all(isinstance(x, dict) and ("role" in x or "from" in x) for x in items)


def _is_row(item: dict[str, Any], names: Collection[str]) -> bool:
    return any(fold(key) in names for key in item)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {line + error.lineno - 1} is not valid JSON: {error.msg} (column "
            f"{error.colno}). Write one whole JSON object on each line, or one list of them."
        ) from error
    except RecursionError as error:
        raise limits.too_deep(f"{path}, line {line}") from error
    except ValueError as error:
        raise UsageError(f"{path}, line {line} has too long a number. Put it in quotes.") from error
