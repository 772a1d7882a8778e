"""Stream a file's rows, by the reader that its suffix names."""

import bz2
import gzip
import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from groupwise.config import DataSpec
from groupwise.data.columns import (
    ANSWER_COLUMNS,
    CONVERSATION_COLUMNS,
    IMAGE_COLUMNS,
    Row,
    fold,
    known_names,
)
from groupwise.data.formats.delimited import delimited_rows, has_header
from groupwise.data.formats.json_files import json_rows
from groupwise.data.formats.limits import check_row
from groupwise.data.formats.tables import Totals
from groupwise.data.templates import fields
from groupwise.errors import UsageError, first_line
from groupwise.system.text import HAS_NUL, decode

log = logging.getLogger(__name__)

BLOCK_BYTES = 2**22
LAYOUT_COLUMNS = frozenset(
    {*CONVERSATION_COLUMNS, *IMAGE_COLUMNS, "instruction", "query", "chosen"}
)
"""The further columns that may hold the prompt. They too show which line is a table's header."""


def _unzipped(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not re.search(r"/$|^__MACOSX/", n)]
        if len(names) != 1:
            raise UsageError(f"{path} holds {len(names)} files. Unpack it, and name one of them.")
        return archive.open(names[0])


def _from_zstandard(path: Path) -> Any:
    import pyarrow as pa  # Takes a while to import.

    return io.BufferedReader(pa.input_stream(path, compression="zstd"))


_COLUMNAR = (".parquet", ".arrow", ".feather")
_PACKED: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _from_zstandard,
    ".zip": _unzipped,
}
_UNREAD = (".xls", ".ods", ".numbers", ".tar", ".tgz", ".7z", ".rar")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", *_COLUMNAR, ".txt")
OTHER_SUFFIXES = (*_PACKED, *_UNREAD)


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _PACKED else path


def read_file(path: Path, options: DataSpec) -> Iterator[Row]:
    """The file's rows, without any that hold a table's totals."""
    for where, row in stored_rows(path, options):
        if type(row) is Totals:
            log.warning("%s holds the table's totals, and is left out.", where)
        else:
            yield where, row


def stored_rows(path: Path, options: DataSpec) -> Iterator[Row]:
    """Every row that the file holds."""
    unpack = _PACKED.get(path.suffix.lower())
    try:
        with unpack(path) if unpack else path.open("rb") as file:
            name = file.name if unpack is _unzipped else unpacked_name(path).name
            for where, row in _rows(file, path, Path(name).suffix.lower(), options):
                check_row(where, row)
                yield where, row
    except (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as e:
        cause = getattr(e, "strerror", None) or first_line(e)
        raise UsageError(
            f"Cannot read {path}: {cause.rstrip('.')}. Check the path, and that the file is whole."
        ) from e


def _rows(file: IO[bytes], path: Path, suffix: str, options: DataSpec) -> Iterable[Row]:
    template_columns = {name: name for name in fields(options.prompt_template or "")}
    names = known_names(template_columns | options.columns)
    table_names = names | LAYOUT_COLUMNS
    named = [fold(theirs) for ours, theirs in options.columns.items() if ours in ANSWER_COLUMNS]
    answers = named or ANSWER_COLUMNS
    if suffix in _UNREAD:
        raise UsageError(f"Groupwise does not read {path}. Unpack it, or save it as .xlsx or .csv.")
    # These two take a while to import.
    if suffix in _COLUMNAR:
        from groupwise.data.formats.arrow import columnar_rows

        return columnar_rows(file if file.seekable() else io.BytesIO(file.read()), path)
    if suffix == ".xlsx":
        from groupwise.data.formats.xlsx import workbook_rows

        return workbook_rows(file.read(), path, table_names, answers)

    blocks = _text_blocks(file, path, options.data_encoding)
    head = "".join(islice(blocks, 2))  # Enough to tell the layout, even after one long line.
    lines = chain.from_iterable(map(io.StringIO, chain([head], blocks)))
    if head.lstrip().startswith("```"):  # In a table or a list of prompts, it would be a row.
        raise UsageError(
            f"{path} starts with a Markdown code fence, as text copied from a chat does. Delete "
            "the ``` lines at its start and its end."
        )
    if suffix in (".csv", ".tsv") or (suffix == ".txt" and has_header(head, path, table_names)):
        return delimited_rows(head, lines, path, table_names, answers)
    if suffix == ".txt" and not re.match(r'[\s\[]*\{\s*"', head):
        prompts = enumerate(map(str.strip, lines), 1)
        return ((f"{path}, line {number}", prompt) for number, prompt in prompts if prompt)
    return json_rows(head, lines, path, suffix, names)


def _text_blocks(file: IO[bytes], path: Path, encoding: str) -> Iterator[str]:
    """Yield the file's text a few megabytes of whole lines at a time."""
    remedy = (
        "Save it as UTF-8, or name its encoding: Windows and Excel often use data_encoding=cp1252."
    )
    line = 1
    while block := file.read(BLOCK_BYTES):
        # Where characters are several bytes wide, as in UTF-16, a newline byte is no place to cut.
        block += file.read() if b"\0" in block else file.readline()
        if (text := decode(block, encoding)) is None:
            line += block.decode(encoding, "replace").partition("\ufffd")[0].count("\n")
            raise UsageError(f"{path}, line {line} is not {encoding.upper()} text. {remedy}")
        if "\0" in text:
            raise UsageError(f"{path} {HAS_NUL} {remedy}")
        line += text.count("\n")
        yield text
