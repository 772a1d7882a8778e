"""Every task's rows, from plain problems and their solutions."""

import hashlib
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from groupwise.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS
from groupwise.tasks.task import Example, Task
from groupwise.types import Problem

_REWRITTEN = {*PROMPT_COLUMNS, *ANSWER_COLUMNS, "example_type"}
_OF_OTHER_ROWS = {"model_solution", "is_correct", "wrong_step", "wrong_step_index", "completion"}


def prepare(problem: Problem, task: Task, seed: int) -> Iterator[dict[str, Any]]:
    """A task's rows for one problem. They depend on the seed and that problem alone."""
    example = Example.of(problem)
    digest = hashlib.sha256(ascii(example.problem).encode()).hexdigest()[:12]
    kept = {k: v for k, v in example.columns.items() if k not in _REWRITTEN | _OF_OTHER_ROWS}
    plain = {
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
