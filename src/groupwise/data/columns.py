"""What a row's columns are called, and the user's own names for them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from groupwise.errors import UsageError, suggestion

Row = tuple[str, Any]
"""Where a row stands, for messages, and the row."""

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "gold", "solution")


def numbered(name: str, rows: Iterable[Any]) -> Iterator[Row]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def fold(name: Any) -> str:
    """A name without its letter case, and with "Final answer" as final_answer."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def find_column(columns: Mapping[str, Any], names: Sequence[str]) -> tuple[str | None, Any]:
    """The first of `names` that has a value, however it is spelled."""
    folded = {fold(name): value for name, value in columns.items()}
    return next(((n, folded[n]) for n in names if folded.get(n) is not None), (None, None))


def known_names(mapping: Mapping[str, str]) -> frozenset[str]:
    """The folded names of the columns that Groupwise itself reads."""
    own = map(fold, mapping.values())
    return frozenset({*PROMPT_COLUMNS, *ANSWER_COLUMNS, "system", "completion", *own})


def remap(row: Row, mapping: Mapping[str, str]) -> Row:
    """The row with each of the user's columns also under the name that `mapping` gives it."""
    where, columns = row
    if not mapping:
        return row
    if not isinstance(columns, Mapping):
        raise UsageError(f"{where} has no columns to map. Leave columns unset.")
    folded = {fold(name): value for name, value in columns.items()}
    added = {}
    for name, theirs in mapping.items():
        if fold(theirs) not in folded:
            present = list(map(str, columns))
            raise UsageError(
                f"{where} has no column {theirs!r}; its columns are: {', '.join(present)}."
                f"{suggestion(theirs, present) or ' Correct the columns option.'}"
            )
        # Left as None, it would give way to another column with one of the usual names.
        added[name] = "" if folded[fold(theirs)] is None else folded[fold(theirs)]
    replaced = set(map(fold, added))
    return where, {k: v for k, v in columns.items() if fold(k) not in replaced} | added
