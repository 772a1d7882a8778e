"""Write problems to a file, and read it back to be sure that it trains as they do."""

import logging
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from groupwise.config import Config
from groupwise.data.answers import bare_answer, worked_solution
from groupwise.data.choices import choices_of
from groupwise.data.columns import ClassIndex, Resolved, answer_column, fold, portable
from groupwise.data.demonstrations import reference_turns
from groupwise.data.layouts import row_template_kwargs, row_tools
from groupwise.data.sources import open_source
from groupwise.data.splits import train_split
from groupwise.data.writers import write_rows
from groupwise.errors import UsageError
from groupwise.types import Problem

log = logging.getLogger(__name__)

_NAMES = {"also": "answer", "accepted": "answers", "system": "system message"}
"""What a message calls a `Problem`'s field, where that differs."""


class _Altered(UsageError):
    """The file would not train as its rows do."""


def write_problems(path: Path, problems: Sequence[Problem]) -> None:
    """Write the problems' rows, or refuse if the file would be read as other problems."""

    def check(draft: Path) -> None:
        _check_same(problems, draft, path)

    try:
        write_rows(path, [problem.columns for problem in problems], check)
    except _Altered:
        # A choice's number may mean another as a cell's text, or among fewer rows. A letter cannot.
        if not any(choices_of(problem.columns) for problem in problems):
            raise
        write_rows(path, list(map(_with_letter, problems)), check)


def _with_letter(problem: Problem) -> Mapping[str, Any]:
    """Return the problem's row, with the answer to a multiple choice as its letter."""
    columns = problem.columns
    if problem.answer not in (choices_of(columns) or ()):
        return columns
    name, _ = answer_column(columns)
    return {key: problem.answer if fold(key) == name else value for key, value in columns.items()}


def _check_same(problems: Sequence[Problem], draft: Path, path: Path) -> None:
    def altered(how: str) -> _Altered:
        is_table = path.suffix.lower() in (".csv", ".tsv", ".xlsx")
        remedy = " Write .jsonl or .parquet, which keep lists, objects and spacing." * is_table
        return _Altered(f"{path} is not written, since {how.rstrip('.')}.{remedy}")

    try:
        with _quiet():  # The source has already had these warnings.
            read_back = train_split(open_source(str(draft), options := Config()), options)
    except UsageError as error:
        cause = str(error).replace(str(draft), path.name)
        raise altered(f"it could not be read back: {cause}") from error
    if len(read_back) != len(problems):
        raise altered(f"{len(read_back):,} of its {len(problems):,} rows would be read back")

    as_text: dict[str, None] = {}
    for number, (given, read) in enumerate(zip(problems, read_back, strict=True), 1):
        before, after = _meaning(given), _meaning(read)
        if any(isinstance(value, ClassIndex | Resolved) for value in given.columns.values()):
            del before["also"]  # It is the old spelling of an answer that is now spelled out.
        for part, value in before.items():
            if after[part] != value:
                raise altered(
                    f"row {number}'s {_NAMES.get(part, part)} would be read back as "
                    f"{reprlib.repr(after[part])}, and not as {reprlib.repr(value)}"
                )
        for name, value in portable(given.columns).items():
            if not isinstance(value, str | None) and isinstance(read.columns.get(name), str):
                as_text[name] = None
    if as_text:
        log.warning(
            "From %s, a reward of your own gets these columns as text: %s.",
            path.name,
            ", ".join(as_text),
        )


def _meaning(problem: Problem) -> dict[str, Any]:
    """Return what the model is asked, what it is graded by, and what a warm-up would teach it."""
    names = (field.name for field in fields(problem) if field.name not in ("columns", "where"))
    meaning = {name: getattr(problem, name) for name in names}
    meaning["tools"] = row_tools(problem.columns)
    meaning["chat_template_kwargs"] = row_template_kwargs(problem.columns)
    meaning["demonstration"] = None
    with suppress(UsageError):  # Only a warm-up needs the row to have one that can be read.
        meaning["demonstration"] = (
            reference_turns(problem) or worked_solution(problem) or bare_answer(problem)
        )
    return meaning


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("groupwise.data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
