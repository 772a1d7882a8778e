"""For `data filter`: the kinds of problem that a rule cannot grade."""

import re
from collections.abc import Callable

from groupwise.rewards.answers.equivalence import plain_number
from groupwise.types import Problem

# Options A, B and C in turn, each marked as "(A)", "A)", "A." or "A:".
_CHOICES = re.compile("(?s)" + ".{,300}?".join(rf"(?:\({x}\)|(?<!\S){x}[).:]\s)" for x in "ABC"))

FAULTS: dict[str, Callable[[Problem], bool]] = {
    "non-numeric": lambda problem: plain_number(problem.answer or "") is None,
    "links": lambda problem: bool(re.search(r"https?://|\bwww\.", _text(problem))),
    "choices": lambda problem: bool(_CHOICES.search(_text(problem))),
}


def _text(problem: Problem) -> str:
    return "\n".join(message["content"] for message in problem.messages)
