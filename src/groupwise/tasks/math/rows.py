"""The tasks' rows: made from plain problems by `data prepare`, and sifted by `data filter`."""

import hashlib
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from groupwise.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, find_column
from groupwise.data.images.markers import image_keys
from groupwise.data.images.row_image import RowImage
from groupwise.data.problems import wording
from groupwise.rewards.answers.equivalence import plain_number
from groupwise.tasks.task import Example, Task
from groupwise.types import Problem

_REWRITTEN = {*PROMPT_COLUMNS, *ANSWER_COLUMNS, "example_type"}
_OF_OTHER_ROWS = {"model_solution", "is_correct", "wrong_step", "wrong_step_index", "completion"}
# Options A, B and C in turn, each marked as "(A)", "A)", "A." or "A:".
_CHOICES = re.compile("(?s)" + ".{,300}?".join(rf"(?:\({x}\)|(?<!\S){x}[).:]\s)" for x in "ABC"))

FAULTS: dict[str, Callable[[Problem], bool]] = {
    "non-numeric": lambda problem: plain_number(problem.answer or "") is None,
    "links": lambda problem: bool(re.search(r"https?://|\bwww\.", _text(problem))),
    "choices": lambda problem: bool(_CHOICES.search(_text(problem))),
}
"""The kinds of problem that a rule cannot grade, by their names in `data filter --drop`."""


def prepare(problem: Problem, task: Task, seed: int) -> Iterator[dict[str, Any]]:
    """A task's rows for one problem. They depend on the seed and that problem alone."""
    example = Example.of(problem)
    digest = hashlib.sha256(ascii(example.problem).encode()).hexdigest()[:12]
    kept = {k: v for k, v in example.columns.items() if k not in _REWRITTEN | _OF_OTHER_ROWS}
    plain: dict[str, Any] = {
        "id": digest,
        "example_type": task.name,
        "problem": example.problem,
        "answer": example.answer,
    }
    roles = [message["role"] for message in problem.messages]
    if roles[:-1] not in ([], ["system"]):  # A task's row holds one question.
        return
    if roles[0] == "system":
        plain["system"] = problem.messages[0]["content"]
    if solution := reference_solution(example):
        plain["solution"] = solution
    plain |= kept
    if problem.images and not image_keys(plain):  # They came in the messages, which are not kept.
        plain["images"] = list(map(RowImage.of, problem.images))
    rng = random.Random(f"{seed} {task.name} {digest}")
    for added in task.rows(replace(example, columns=plain), rng):
        row = plain | added
        if example.answer is not None and not task.lacks(Example.of(replace(problem, columns=row))):
            yield row


def reference_solution(example: Example) -> Any:
    """The reference's working: in its own column, before ####, in a reply or a right attempt."""
    columns = example.columns
    worked = columns.get("answer") if "####" in str(columns.get("answer")).strip()[1:] else None
    right = (
        columns.get("model_solution") if str(columns.get("is_correct")).lower() == "true" else None
    )
    turns = columns.get("messages")
    last = turns[-1] if isinstance(turns, list) and turns else {}
    reply = last.get("content") if last.get("role") == "assistant" else None
    return columns.get("solution") or columns.get("full_solution") or worked or reply or right


def repeat_key(problem: Problem) -> str:
    """Return a key that is equal for rows that ask the model the same thing, in the same task."""
    task = find_column(problem.columns, ("example_type",))[1]
    shown = {"tutor": "model_solution", "finalization": "partial_solution"}.get(str(task), "")
    return repr((wording(problem), task, find_column(problem.columns, (shown,))[1]))


def _text(problem: Problem) -> str:
    return "\n".join(message["content"] for message in problem.messages)
