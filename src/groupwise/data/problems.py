"""Read rows as problems, and choose the ones to train and to evaluate on."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from groupwise.config import Config, DataOptions
from groupwise.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, Row, find_column, fold
from groupwise.data.gold import gold_answer
from groupwise.data.sources import HELD_OUT_SPLITS, Splits, open_source
from groupwise.errors import UsageError
from groupwise.types import Message, Problem


def training_problems(options: DataOptions) -> tuple[list[Problem], list[Problem]]:
    """The problems to train on, and the held-out ones, of which there may be none."""
    if options.data is None:
        raise UsageError("There is nothing to train on. Give data: a file, folder or Hub name.")
    splits = open_source(options.data, options)
    train = train_problems(splits, options.train_split)
    if options.eval_data is not None:
        return train, held_out_problems(open_source(options.eval_data, options), options.eval_split)
    if options.eval_split is None and not any(name in splits for name in HELD_OUT_SPLITS):
        return train, []
    return train, held_out_problems(splits, options.eval_split)


def held_out_sets(config: Config, main: list[Problem]) -> dict[str | None, list[Problem]]:
    """`main` under no name, if there is any, and then each of `eval_sets`."""
    sets: dict[str | None, list[Problem]] = {None: main} if main else {}
    for name in config.eval_sets:
        own = config.for_set(name)
        sets[name] = held_out_problems(open_source(own.eval_data, own), own.eval_split)
    return sets


def train_problems(splits: Splits, split: str) -> list[Problem]:
    if None in splits and split != "train":
        raise UsageError("train_split is set, but data has no splits. Leave it unset.")
    return _read(splits, None if None in splits else split)


def held_out_problems(splits: Splits, split: str | None) -> list[Problem]:
    if split is None and None not in splits:
        only = next(iter(splits)) if len(splits) == 1 else "test"
        return _read(splits, next((name for name in HELD_OUT_SPLITS if name in splits), only))
    return _read(splits, split)


def _read(splits: Splits, split: str | None) -> list[Problem]:
    if split not in splits:
        found = ", ".join(name for name in splits if name) or "none"
        raise UsageError(
            f"The data has no split {split!r}; its splits are: {found}. "
            "Choose with train_split and eval_split, or name a file."
        )
    if not (problems := to_problems(splits[split]())):
        raise UsageError(f"The data{f' split {split!r}' if split else ''} has no rows. Add some.")
    return problems


def run_fingerprint(train: Sequence[Problem], sets: Mapping[str | None, Sequence[Problem]]) -> str:
    """A hash that changes when any prompt or answer does, or their order."""
    digest = hashlib.sha256()
    for split in (train, sets.get(None, ()), *(own for name, own in sets.items() if name)):
        for problem in split:
            digest.update(ascii((problem.prompt, problem.answer, problem.system)).encode())
        digest.update(b"\n")
    return digest.hexdigest()


def wording(problem: Problem) -> str:
    """What a problem asks, whatever its case, its spacing and its task."""
    *earlier, last = (message["content"] for message in problem.messages)
    _, system = find_column(problem.columns, ("system",))
    return " ".join(
        " ".join([str(system or ""), *earlier, problem.asked or last]).casefold().split()
    )


def to_problems(rows: Iterable[Row]) -> list[Problem]:
    return [to_problem(row, where) for where, row in rows]


def to_problem(row: Any, where: str, *, needs_prompt: bool = True) -> Problem:
    """A row is an object with a prompt, or just the prompt: text or a list of messages."""
    if isinstance(row, Problem):
        return row
    columns = dict(row) if isinstance(row, Mapping) else {"prompt": row}
    name, prompt = find_column(columns, PROMPT_COLUMNS)
    source, answer = find_column(columns, ANSWER_COLUMNS)
    # Beside a blank answer, a solution that marks no result is working, not the answer.
    is_blank = source == "solution" and len(set(map(fold, columns)) & set(ANSWER_COLUMNS)) > 1
    if is_blank and _answer(answer) == str(answer).strip():
        answer = None
    _, system = find_column(columns, ("system",))

    if isinstance(prompt, list | tuple):
        prompt = to_messages(prompt, where)
        # A whole conversation ends with the reply, which the model must not be shown.
        if name == "messages" and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            reply = prompt.pop()["content"]
            answer = reply if answer is None else answer
    elif not isinstance(prompt, str) or not prompt.strip():
        if needs_prompt:
            raise UsageError(
                f"{where} has no prompt; its columns are: {', '.join(map(str, columns))}. Put "
                f"text or a list of messages in one of: {', '.join(PROMPT_COLUMNS)}. Or name "
                "your own column, as in --columns prompt=NAME."
            )
        prompt = ""
    if not isinstance(system, str | None):
        raise UsageError(f"{where}: system must be text, not {type(system).__name__}.")
    return Problem(prompt, _answer(answer), system or None, columns)


def to_messages(items: Sequence[Any], where: str) -> list[Message]:
    def is_message(item: Any) -> bool:
        return isinstance(item, Mapping) and all(
            isinstance(item.get(key), str) for key in ("role", "content")
        )

    if not items or not all(map(is_message, items)):
        raise UsageError(f'{where}: each message needs a "role" and a "content" that are text.')
    return [dict(item) for item in items]


def _answer(value: Any) -> str | None:
    if isinstance(value, list):  # Several parts of one answer.
        return ", ".join(filter(None, map(_answer, value))) or None
    if isinstance(value, float):
        return f"{Decimal(str(value)).normalize():f}" if math.isfinite(value) else None
    if isinstance(value, Decimal):
        return f"{value:f}"
    return None if value is None else gold_answer(str(value))
