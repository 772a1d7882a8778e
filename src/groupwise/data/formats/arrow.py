"""Rows from Parquet and Arrow files."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from groupwise.data.columns import Row, numbered, with_class_names
from groupwise.errors import UsageError, first_line

BATCH_ROWS = 1024
BATCH_BYTES = 2**22
"""A batch has fewer rows where they are large, as rows with images are."""


def columnar_rows(file: IO[bytes], path: Path) -> Iterator[Row]:
    try:
        schema, batches = _open(file)
        rows = (row for batch in batches for row in _rows(batch))
        yield from numbered(str(path), with_class_names(rows, _class_names(schema)))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UsageError(
            f"Cannot read {path} as Parquet or Arrow: {first_line(error)}. Save or download it "
            "again."
        ) from error


def _open(file: IO[bytes]) -> tuple[Any, Iterable[Any]]:
    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"PAR1"):
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        rows = min((_rows_at_once(g.num_rows, g.total_byte_size) for g in groups), default=1)
        return table.schema_arrow, table.iter_batches(rows, use_threads=False)
    if magic == b"ARROW1":
        table = pa.ipc.open_file(file)
        return table.schema, map(table.get_batch, range(table.num_record_batches))
    stream = pa.ipc.open_stream(file)  # The datasets library saves this under the same suffix.
    return stream.schema, stream


def _rows_at_once(rows: int, size: int) -> int:
    """Return how many rows make a batch, if that many `rows` take `size` bytes."""
    return max(1, min(BATCH_ROWS, BATCH_BYTES * max(1, rows) // max(1, size)))


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():  # Widened as it is, 0.1 would be 0.10000000149.
            exact = batch.column(index).cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(index, field.name, exact)
    encoded = [field.name for field in batch.schema if isinstance(field.type, pa.JsonType)]
    at_once = _rows_at_once(len(batch), batch.nbytes)
    for start in range(0, len(batch), at_once):
        for row in batch.slice(start, at_once).to_pylist():
            yield row | {name: json.loads(row[name] or "null") for name in encoded}


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the classes of each ClassLabel column, in a file that `datasets` wrote."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info") or {}
    return {
        name: feature["names"]
        for name, feature in (info.get("features") or {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
