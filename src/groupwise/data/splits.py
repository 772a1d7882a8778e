"""The problems to train on, and those to evaluate on."""

from collections.abc import Iterable, Iterator, Sequence

from groupwise.config import Config
from groupwise.data.columns import Row
from groupwise.data.problems import ProblemReader
from groupwise.data.sources import HELD_OUT_SPLITS, Splits, open_source
from groupwise.data.store import Store
from groupwise.errors import UsageError
from groupwise.types import Problem, Progress, no_progress


def training_problems(
    config: Config, progress: Progress = no_progress
) -> tuple[Sequence[Problem], list[Problem]]:
    """The problems to train on, and the held-out ones, of which there may be none."""
    if config.data is None:
        raise UsageError("There is nothing to train on. Give data: a file, folder or Hub name.")
    splits = open_source(config.data, config)
    train = train_split(splits, config, progress)
    if config.eval_data is not None:
        return train, held_out_problems(config.eval_data, config)
    if config.eval_split is None and not any(name in splits for name in HELD_OUT_SPLITS):
        return train, []
    return train, held_out_split(splits, config)


def held_out_sets(config: Config, main: list[Problem]) -> dict[str | None, list[Problem]]:
    """`main` under no name, if there is any, and then each of `eval_sets`."""
    sets: dict[str | None, list[Problem]] = {None: main} if main else {}
    for name in config.eval_sets:
        own = config.for_set(name)
        sets[name] = held_out_problems(own.eval_data, own)
    return sets


def train_split(splits: Splits, config: Config, progress: Progress = no_progress) -> Store:
    if None in splits and config.train_split != "train":
        raise UsageError("train_split is set, but data has no splits. Leave it unset.")
    return _read(splits, None if None in splits else config.train_split, config, progress)


def held_out_problems(source: object, config: Config) -> list[Problem]:
    return held_out_split(open_source(source, config), config)


def held_out_split(splits: Splits, config: Config) -> list[Problem]:
    split = config.eval_split
    if split is None and None not in splits:
        only = next(iter(splits)) if len(splits) == 1 else "test"
        split = next((name for name in HELD_OUT_SPLITS if name in splits), only)
    return list(_read(splits, split, config, no_progress))


def _read(splits: Splits, split: str | None, config: Config, progress: Progress) -> Store:
    if split not in splits:
        found = ", ".join(name for name in splits if name) or "none"
        raise UsageError(
            f"The data has no split {split!r}; its splits are: {found}. "
            "Choose with train_split and eval_split, or name a file."
        )
    reader = ProblemReader(config)
    rows = _counted(splits[split](), progress)
    if not (problems := Store(reader.problem(row, where) for where, row in rows)):
        raise UsageError(f"The data{f' split {split!r}' if split else ''} has no rows. Add some.")
    return problems


def _counted(rows: Iterable[Row], progress: Progress) -> Iterator[Row]:
    for count, row in enumerate(rows, 1):
        if count % 10_000 == 0:
            progress(count, 0.0)
        yield row
