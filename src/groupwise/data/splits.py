"""The problems to train on, and those to evaluate on."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from groupwise.config import DataSpec
from groupwise.data.columns import Row
from groupwise.data.mistakes import mistakes, names_mistakes
from groupwise.data.problems import ProblemReader
from groupwise.data.sources import HELD_OUT_SPLITS, Splits, open_source
from groupwise.data.store import Store, sharing_objects
from groupwise.errors import UsageError
from groupwise.types import Problem, Progress, no_progress

HELD_OUT_ROWS = "held_out.jsonl"
"""In a run's folder, the rows of its verdict, with `columns` already applied."""


def training_problems(
    options: DataSpec, progress: Progress = no_progress
) -> tuple[Sequence[Problem], list[Problem]]:
    """The problems to train on, and the held-out ones, of which there may be none."""
    if options.data is None:
        raise UsageError("There is nothing to train on. Give data: a file, folder or Hub name.")
    if names_mistakes(options):
        splits = open_source(str(Path(options.data, "attempts.jsonl")), options, mistakes)
    else:
        splits = open_source(options.data, options)
    train = train_split(splits, options, progress)
    if options.eval_data is not None:
        return train, held_out_problems(options.eval_data, options)
    if options.eval_split is None and not any(name in splits for name in HELD_OUT_SPLITS):
        return train, []
    return train, held_out_split(splits, options)


def train_split(splits: Splits, options: DataSpec, progress: Progress = no_progress) -> Store:
    if None in splits and options.train_split != "train":
        raise UsageError("train_split is set, but data has no splits. Leave it unset.")
    return _read(splits, None if None in splits else options.train_split, options, progress)


def held_out_problems(source: object, options: DataSpec) -> list[Problem]:
    if are_kept_rows(source):
        options = options.model_copy(update={"columns": {}, "data_encoding": "utf-8"})
    return held_out_split(open_source(source, options), options)


def are_kept_rows(source: object) -> bool:
    """Return whether the source is the file in which a run keeps its held-out rows."""
    path = Path(source if isinstance(source, str) else "").expanduser()
    return path.name == HELD_OUT_ROWS and (path.parent / "run.json").is_file()


def held_out_split(splits: Splits, options: DataSpec) -> list[Problem]:
    split = options.eval_split
    if split is None and None not in splits:
        only = next(iter(splits)) if len(splits) == 1 else "test"
        split = next((name for name in HELD_OUT_SPLITS if name in splits), only)
    return list(_read(splits, split, options, no_progress))


def _read(splits: Splits, split: str | None, options: DataSpec, progress: Progress) -> Store:
    if split not in splits:
        present = ", ".join(name for name in splits if name) or "none"
        raise UsageError(
            f"The data has no split {split!r}; its splits are: {present}. "
            "Choose with train_split and eval_split, or name a file."
        )
    read = splits[split]
    stream = ProblemReader(options, read.origin).stream(_counted(read(), progress))
    if not (problems := Store(map(sharing_objects, stream) if read.shares_objects else stream)):
        raise UsageError(f"The data{f' split {split!r}' if split else ''} has no rows. Add some.")
    return problems


def _counted(rows: Iterable[Row], progress: Progress) -> Iterator[Row]:
    for count, row in enumerate(rows, 1):
        if count % 10_000 == 0:
            progress(count, 0.0)
        yield row
