"""An evaluation's folder as training data: the problems that the model got wrong there."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from groupwise.config import DataSpec
from groupwise.data.columns import Row
from groupwise.data.files import read_file
from groupwise.data.order import fixed_subset
from groupwise.errors import UsageError

SOLVED_PER_MISTAKE = 3
"""Mistakes tend to be alike. If all have one label, a model that learns them gives no other."""


def names_mistakes(options: DataSpec) -> bool:
    """Return whether `data` is an evaluation's folder, and no split of it has been asked for."""
    if not isinstance(options.data, str) or options.train_split != "train":
        return False
    return Path(options.data, "eval.json").expanduser().is_file()


def mistakes(path: Path, options: DataSpec) -> Iterator[Row]:
    """Yield each problem that has a wrong attempt in attempts.jsonl, among some that were solved.

    Each comes once, and as it was given.
    """
    folder, rates = path.parent, list[float | None]()
    if not (folder / "results.json").is_file():
        raise UsageError(f"The evaluation in {folder} has not finished. Repeat its command.")
    if json.loads((folder / "eval.json").read_bytes())["settings"]["kind"] == "attempts":
        rates = [attempt["pass_rate"] for _, attempt in _first_attempts(path, options)]
    wrong = [index for index, rate in enumerate(rates) if rate is not None and rate < 1]
    solved = [index for index, rate in enumerate(rates) if rate == 1]
    if not wrong:
        fact = (
            f"all {len(solved):,} problems were solved" if solved else "no reply is right or wrong"
        )
        raise UsageError(
            f"In {folder}, {fact}, so it has no mistakes to train on. Give other data."
        )
    kept = {*wrong, *fixed_subset(solved, SOLVED_PER_MISTAKE * len(wrong))}
    for index, (where, attempt) in enumerate(_first_attempts(path, options)):
        if index in kept:
            yield where, _own_columns(attempt)


def _first_attempts(path: Path, options: DataSpec) -> Iterator[Row]:
    for _, attempts in groupby(read_file(path, options), lambda row: row[1]["problem_index"]):
        yield next(attempts)


def _own_columns(attempt: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row without the results, and with the columns that a result took the place of."""
    own = {name: attempt[name] for name in takewhile(lambda n: n != "problem_index", attempt)}
    for kept_as in attempt.keys() - own.keys():
        if (name := re.sub("^(original_)+", "", kept_as)) in own:
            own[name] = attempt[kept_as]
    return own
