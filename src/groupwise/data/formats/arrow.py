"""Rows from Parquet and Arrow files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from groupwise.data.columns import Row, numbered
from groupwise.errors import UsageError, first_line


def columnar_rows(path: Path) -> Iterator[Row]:
    try:
        table = _read_table(path)
        for index, field in enumerate(table.schema):
            if field.type == pa.float32():  # Widened as it is, 0.1 would be 0.10000000149.
                exact = table.column(index).cast(pa.string()).cast(pa.float64())
                table = table.set_column(index, field.name, exact)
        rows = table.to_pylist()
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UsageError(
            f"Cannot read {path} as Parquet or Arrow: {first_line(error)}. Save or download it "
            "again."
        ) from error
    return numbered(str(path), rows)


def _read_table(path: Path) -> Any:
    with path.open("rb") as file:
        magic = file.read(6)
        file.seek(0)
        if magic.startswith(b"PAR1"):
            return parquet.ParquetFile(file).read()
        # The datasets library saves Arrow's stream format under the same suffix.
        return (pa.ipc.open_file if magic == b"ARROW1" else pa.ipc.open_stream)(file).read_all()
