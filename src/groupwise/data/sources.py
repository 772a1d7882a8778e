"""Where rows come from: a file, a folder of splits, the Hub, a generator, or Python."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from groupwise.config import DataSpec
from groupwise.config.values import pairs
from groupwise.data import directory, word_problems
from groupwise.data.choices import with_numbers_resolved
from groupwise.data.columns import (
    PROMPT_COLUMNS,
    Row,
    fold,
    numbered,
    remap,
    rows_of_columns,
    with_class_names,
)
from groupwise.data.files import LAYOUT_COLUMNS, OTHER_SUFFIXES, SUFFIXES, read_file, unpacked_name
from groupwise.data.images.features import undecoded_rows
from groupwise.data.images.payloads import Origin
from groupwise.data.templates import fields
from groupwise.errors import UsageError, first_line, require, suggestion
from groupwise.types import Problem


@dataclass(frozen=True)
class Reader:
    """Yields one split's rows, when it is called."""

    rows: Callable[[], Iterable[Row]]
    shares_objects: bool = False
    """Whether the rows' values are a caller's objects, rather than made as they are read."""
    origin: Origin = field(default_factory=Origin)

    def __call__(self) -> Iterable[Row]:
        return self.rows()


FileReader = Callable[[Path, DataSpec], Iterable[Row]]
Splits = Mapping[str | None, Reader]
"""A reader for each split. A source with no splits has the one key None."""

HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "test")
MOST_STREAMED = 2_000_000
"""The most rows that are taken from an iterable with no length."""

_GENERATORS: dict[str, Callable[[], Any]] = {
    "word-problems": word_problems.generate,
    "directory": directory.demonstrations,
    # For an environment that draws its own problems.
    "episodes": lambda: {
        "train": [Problem("")],
        "test": [Problem("", columns={"seed": seed}) for seed in range(1000)],
    },
}
_GYM_TRAIN_ROWS, _GYM_HELD_OUT_ROWS = 2000, 200
_GYM_SEEDS = {"train": 10**9, "test": 0}
"""reasoning-gym seeds item i with the seed plus i, so seeds close together share problems."""
_HUB_NAME = re.compile(r"([\w-][\w.-]*/[\w.-]+)(?::([\w.-]+))?")


def open_source(source: Any, options: DataSpec, rows_of: FileReader = read_file) -> Splits:
    """Return a reader for each split of a source. Its rows have `options.columns` applied."""

    def mapped(read: Reader) -> Iterator[Row]:
        return with_numbers_resolved(remap(row, options.columns) for row in read())

    splits = _splits(source, options, rows_of)
    return {name: replace(read, rows=partial(mapped, read)) for name, read in splits.items()}


def records(table: Any) -> Any:
    """Return the rows of a pandas, Polars or Arrow table, which would iterate over its columns.

    Anything else is returned as it is.
    """
    if hasattr(table, "iterrows"):
        return table.to_dict("records")
    if hasattr(table, "to_dicts"):
        return table.to_dicts()
    return table.to_pylist() if hasattr(table, "to_pylist") else table


def _splits(source: Any, options: DataSpec, rows_of: FileReader) -> Splits:
    if isinstance(source, str):
        return _named(source, options, rows_of)
    if not isinstance(source, Mapping) or _is_by_column(source, options):
        return {None: _in_memory("the data", source, options)}
    return {
        name: _in_file(Path(rows).expanduser().absolute(), options, rows_of)
        if isinstance(rows, str | os.PathLike)
        else _in_memory(f"split {name}", rows, options)
        for name, rows in source.items()
    }


def _is_by_column(source: Mapping[str, Any], options: DataSpec) -> bool:
    """Return whether a mapping's keys are the names of columns, rather than of splits."""
    named = (*options.columns.values(), *fields(options.prompt_template or ""))
    own = {fold(name) for name in named} - {options.train_split, *HELD_OUT_SPLITS}
    return not {*PROMPT_COLUMNS, *LAYOUT_COLUMNS, *own}.isdisjoint(map(fold, source))


def _in_file(path: Path, options: DataSpec, rows_of: FileReader) -> Reader:
    return Reader(partial(rows_of, path, options), origin=Origin.beside(path))


def _in_memory(name: str, rows: Any, options: DataSpec) -> Reader:
    if not isinstance(rows, Iterable) and not hasattr(rows, "to_pylist"):
        raise UsageError(f"{name.capitalize()} is {rows!r}. Give a file, a folder or a Hub name.")
    # A `datasets` data set makes each row as it is read.
    return Reader(
        partial(_given, name, rows, options), shares_objects=not hasattr(rows, "features")
    )


def _each_in_memory(splits: Mapping[str, Any], options: DataSpec) -> Splits:
    return {name: _in_memory(f"split {name}", rows, options) for name, rows in splits.items()}


def _given(name: str, rows: Any, options: DataSpec) -> Iterator[Row]:
    rows = rows_of_columns(rows, name.capitalize()) if isinstance(rows, Mapping) else records(rows)
    features = getattr(rows, "features", None)  # Those of a `datasets` data set.
    columns = features.items() if isinstance(features, Mapping) else ()
    labels = {column: kind.names for column, kind in columns if hasattr(kind, "int2str")}
    stream = numbered(name, with_class_names(undecoded_rows(rows, options.columns), labels))
    yield from stream if isinstance(rows, Sized) else islice(stream, MOST_STREAMED)
    if next(stream, None):
        raise UsageError(
            f"{name.capitalize()} goes on past {MOST_STREAMED:,} rows, and may have no end. Take "
            "as many as the run needs with itertools.islice, or write them to a file."
        )


def _named(source: str, options: DataSpec, rows_of: FileReader) -> Splits:
    if source.startswith("generated:"):
        return _each_in_memory(_generated(source.removeprefix("generated:")), options)
    if source.startswith("reasoning-gym:"):
        return _each_in_memory(_from_reasoning_gym(source.removeprefix("reasoning-gym:")), options)
    path = Path(source).expanduser()
    if path.is_dir():
        files = _split_files(path, options.train_split)
        # Beside its own archive, an unpacked file comes last, and so is the one that is read.
        files.sort(key=lambda file: file == unpacked_name(file))
        readers: Splits = {unpacked_name(f).stem: _in_file(f, options, rows_of) for f in files}
        return readers or _from_hub(str(path), None, options)
    if path.exists():
        return {None: _in_file(path, options, rows_of)}
    hub = _HUB_NAME.fullmatch(source)
    if hub and path.suffix.lower() not in SUFFIXES + OTHER_SUFFIXES:
        return _from_hub(hub[1], hub[2], options)
    hint = suggestion(source, map(str, path.parent.glob("*")))
    raise UsageError(
        f"There is no file or folder {source}.{hint} A Hub data set is written OWNER/NAME."
    )


def _split_files(folder: Path, train_split: str) -> list[Path]:
    """The folder's JSONL files, or else those of the same kind as one named for a split."""
    files, splits = sorted(folder.iterdir()), (train_split, *HELD_OUT_SPLITS)
    for split in splits:
        for suffix in SUFFIXES:
            alike = [file for file in files if unpacked_name(file).suffix.lower() == suffix]
            if alike and (
                any(file.suffix.lower() == ".jsonl" for file in alike)
                or any(unpacked_name(file).stem == split for file in alike)
            ):
                return alike
    # `datasets` would read a table with pandas, which turns 007 into 7.
    if table := next(folder.rglob("*.[ct]sv*"), None):
        raise UsageError(
            f"No file in {folder} is named for a split. Give a file, such as {table}, or name "
            f"them {train_split}{table.suffix} and test{table.suffix}."
        )
    return []


def _generated(name: str) -> Any:
    if name not in _GENERATORS:
        raise UsageError(f"Groupwise generates {', '.join(_GENERATORS)}, but not {name!r}.")
    return _GENERATORS[name]()


def _from_hub(name: str, subset: str | None, options: DataSpec) -> Splits:
    import datasets  # Takes seconds to import.
    from huggingface_hub.constants import HF_HUB_CACHE

    try:
        splits = datasets.load_dataset(name, subset)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"Cannot load the data set {name}: {first_line(error)} Give a file, a folder "
            "with train.jsonl, or a Hub name as OWNER/NAME or OWNER/NAME:SUBSET."
        ) from error
    # A stranger's rows could otherwise put any picture on this machine before a model or a server.
    caches = (HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE)
    downloaded = Origin(within=tuple(map(os.path.abspath, caches)))
    origin = Origin(os.path.realpath(name)) if os.path.isdir(name) else downloaded
    readers = _each_in_memory(splits, options)
    return {split: replace(read, origin=origin) for split, read in readers.items()}


def _from_reasoning_gym(text: str) -> dict[str, Iterator[dict[str, Any]]]:
    """Return the splits for a task's name and settings, as in chain_sum,min_terms=3,size=5000."""
    require("reasoning_gym", extra="reasoning-gym", purpose="data=reasoning-gym:NAME")
    from reasoning_gym.factory import DATASETS, create_dataset  # Takes seconds to import.

    name, _, given = text.partition(",")
    if name not in DATASETS:
        raise UsageError(f"reasoning-gym has no task {name!r}.{suggestion(name, DATASETS)}")
    try:
        settings = {key: yaml.safe_load(value) for key, value in pairs(given).items()}
        sizes = {"train": settings.pop("size", _GYM_TRAIN_ROWS), "test": _GYM_HELD_OUT_ROWS}
        made = {
            k: create_dataset(name, size=sizes[k], seed=_GYM_SEEDS[k], **settings)
            for k in _GYM_SEEDS
        }
    except (AssertionError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UsageError(
            f"{name} cannot have the settings {given!r}: {first_line(error)}"
        ) from error
    held_out = list(made["test"])
    asked = {item["question"] for item in held_out}

    def row(item: dict[str, Any]) -> dict[str, Any]:
        entry = json.dumps({"task": name, "settings": settings, "item": item}, default=str)
        return {"question": item["question"], "answer": item["answer"], "reasoning_gym": entry}

    return {
        "train": (row(item) for item in made["train"] if item["question"] not in asked),
        "test": map(row, held_out),
    }
