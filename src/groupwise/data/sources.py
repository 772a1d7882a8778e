"""Where rows come from: a file, a folder of splits, the Hub, a generator, or Python."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from groupwise.data import word_problems
from groupwise.errors import UsageError, first_line, suggestion
from groupwise.textfiles import read_text

Row = tuple[str, Any]
"""Where a row stands, for messages, and the row."""

Splits = Mapping[str | None, Callable[[], Iterable[Row]]]
"""A reader for each split. A source with no splits has the one key None."""

_GENERATORS = {"word-problems": word_problems.generate}
_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HUB_NAME = re.compile(r"([\w-][\w.-]*/[\w.-]+)(?::([\w.-]+))?")
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|arrow|xlsx|txt|gz)", re.IGNORECASE)


def open_source(source: Any) -> Splits:
    if isinstance(source, Mapping):
        return {name: partial(_numbered, f"split {name}", rows) for name, rows in source.items()}
    if not isinstance(source, str):
        if hasattr(source, "iterrows"):  # A DataFrame would iterate over its column names.
            source = source.to_dict("records")
        if not isinstance(source, Iterable):
            raise UsageError(f"The data is {source!r}. Give a file, a folder or a Hub name.")
        return {None: partial(_numbered, "the data", source)}
    if source.startswith("generated:"):
        return _generated(source.removeprefix("generated:"))

    path = Path(source).expanduser()
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if file.suffix.lower() == ".jsonl"]
        return {f.stem: partial(read_file, f) for f in files} or _from_hub(str(path), None)
    if path.exists():
        return {None: partial(read_file, path)}
    if (hub := _HUB_NAME.fullmatch(source)) and not _DATA_FILE.fullmatch(source):
        return _from_hub(hub[1], hub[2])
    hint = suggestion(source, map(str, path.parent.glob("*")))
    raise UsageError(
        f"There is no file or folder {source}.{hint} A Hub data set is written OWNER/NAME."
    )


def read_file(path: Path) -> Iterator[Row]:
    """The rows of a JSONL file, or of a JSON file that holds a list."""
    if _DATA_FILE.fullmatch(path.name) and path.suffix.lower() not in _FILE_SUFFIXES:
        raise UsageError(f"{path} is not JSONL. Convert it to one JSON object on each line.")
    text = read_text(path)
    if re.match(r"\s*\[\s*[{\]]", text):
        yield from _numbered(str(path), _parse_json(text, path, 1))
        return
    # Not splitlines: JSON strings may hold U+2028 and its kin unescaped.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.removeprefix("\ufeff").strip():
            yield f"{path}, line {number}", _parse_json(line, path, number)


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {line + error.lineno - 1} is not valid JSON: {error.msg} (column "
            f"{error.colno}). Each line must be one whole JSON object."
        ) from error
    except (RecursionError, ValueError) as error:
        raise UsageError(
            f"{path}, line {line} is nested too deeply or has too long a number. Mend the row."
        ) from error


def _numbered(name: str, rows: Iterable[Any]) -> Iterator[Row]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _generated(name: str) -> Splits:
    if name not in _GENERATORS:
        raise UsageError(f"Groupwise generates {', '.join(_GENERATORS)}, but not {name!r}.")
    return open_source(_GENERATORS[name]())


def _from_hub(name: str, subset: str | None) -> Splits:
    import datasets  # Takes seconds to import.

    try:
        splits = datasets.load_dataset(name, subset)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"Cannot load the data set {name}: {first_line(error)} Give a JSONL file, a folder "
            "with train.jsonl, or a Hub name as OWNER/NAME or OWNER/NAME:SUBSET."
        ) from error
    return open_source(dict(splits))
