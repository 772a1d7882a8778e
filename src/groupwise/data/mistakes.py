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
from groupwise.errors import UsageError


def names_mistakes(options: DataSpec) -> bool:
    """Return whether `data` is an evaluation's folder, and no split of it has been asked for."""
    if not isinstance(options.data, str) or options.train_split != "train":
        return False
    return Path(options.data, "eval.json").expanduser().is_file()


def mistakes(path: Path, options: DataSpec) -> Iterator[Row]:
    """Yield each problem that has a wrong attempt in attempts.jsonl, once and as it was given."""
    folder, judged, wrong = path.parent, 0, 0
    if not (folder / "results.json").is_file():
        raise UsageError(f"The evaluation in {folder} has not finished. Repeat its command.")
    if json.loads((folder / "eval.json").read_bytes())["settings"]["kind"] == "attempts":
        for _, attempts in groupby(read_file(path, options), lambda row: row[1]["problem_index"]):
            where, attempt = next(attempts)
            if (pass_rate := attempt["pass_rate"]) is not None:
                judged += 1
                if pass_rate < 1:
                    wrong += 1
                    yield where, _own_columns(attempt)
    if not wrong:
        fact = f"all {judged:,} problems were solved" if judged else "no reply is right or wrong"
        raise UsageError(
            f"In {folder}, {fact}, so it has no mistakes to train on. Give other data."
        )


def _own_columns(attempt: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row without the results, and with the columns that a result took the place of."""
    own = {name: attempt[name] for name in takewhile(lambda n: n != "problem_index", attempt)}
    for kept_as in attempt.keys() - own.keys():
        if (name := re.sub("^(original_)+", "", kept_as)) in own:
            own[name] = attempt[kept_as]
    return own
