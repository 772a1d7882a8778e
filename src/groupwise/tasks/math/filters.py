"""For `data filter`: the kinds of problem that a rule cannot grade, and repeats."""

import re
from collections.abc import Callable

from groupwise.data.columns import find_column
from groupwise.data.problems import wording
from groupwise.rewards.answers.equivalence import plain_number
from groupwise.types import Problem

# Options A, B and C in turn, each marked as "(A)", "A)", "A." or "A:".
_CHOICES = re.compile("(?s)" + ".{,300}?".join(rf"(?:\({x}\)|(?<!\S){x}[).:]\s)" for x in "ABC"))

FAULTS: dict[str, Callable[[Problem], bool]] = {
    "non-numeric": lambda problem: plain_number(problem.answer or "") is None,
    "links": lambda problem: bool(re.search(r"https?://|\bwww\.", _text(problem))),
    "choices": lambda problem: bool(_CHOICES.search(_text(problem))),
}


def exercise(problem: Problem) -> str:
    """What a row asks the model, and of which task: all attempts at one problem have the same."""
    task = find_column(problem.columns, ("example_type",))[1]
    shown = {"tutor": "model_solution", "finalization": "partial_solution"}.get(str(task), "")
    return repr((wording(problem), task, find_column(problem.columns, (shown,))[1]))


def _text(problem: Problem) -> str:
    return "\n".join(message["content"] for message in problem.messages)
