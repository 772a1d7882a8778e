"""Read a file of rows, by the reader that its suffix names."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from groupwise.config import DataOptions
from groupwise.data.columns import Row, known_names
from groupwise.data.formats.delimited import delimited_rows, has_header
from groupwise.data.formats.json_files import json_rows
from groupwise.data.formats.limits import check_row
from groupwise.errors import UsageError
from groupwise.system.text import read_text

_COLUMNAR = (".parquet", ".arrow", ".feather")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", *_COLUMNAR, ".txt")
UNREAD_SUFFIXES = (".gz", ".zip", ".xls", ".ods", ".numbers")


def read_file(path: Path, options: DataOptions) -> Iterator[Row]:
    for where, row in _rows(path, options):
        check_row(where, row)
        yield where, row


def _rows(path: Path, options: DataOptions) -> Iterable[Row]:
    suffix, names = path.suffix.lower(), known_names(options.columns)
    if suffix in UNREAD_SUFFIXES:
        raise UsageError(f"Groupwise does not read {path}. Unpack it, or save it as .xlsx or .csv.")
    # These two take a while to import.
    if suffix in _COLUMNAR:
        from groupwise.data.formats.arrow import columnar_rows

        return columnar_rows(path)
    if suffix == ".xlsx":
        from groupwise.data.formats.xlsx import workbook_rows

        return workbook_rows(path, names)

    remedy = (
        "Save it as UTF-8, or name its encoding: Windows and Excel often use data_encoding=cp1252."
    )
    text = read_text(path, options.data_encoding, remedy)
    if suffix in (".csv", ".tsv") or (suffix == ".txt" and has_header(text, path, names)):
        return delimited_rows(text, path, names)
    if suffix == ".txt" and not re.match(r'[\s\[]*\{\s*"', text):
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        return ((f"{path}, line {number}", line) for number, line in lines if line)
    return json_rows(text, path, names)
