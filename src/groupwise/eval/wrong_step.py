"""Find the first step of a solution from which no sampled continuation reaches the answer."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from groupwise.algorithm.advantages import mean
from groupwise.data.columns import fold
from groupwise.data.images.row_image import RowImage, with_each_image
from groupwise.errors import UsageError
from groupwise.eval.attempts import Row
from groupwise.eval.cache import ResultCache
from groupwise.eval.evaluator import Evaluator, with_results
from groupwise.rewards.answers.extraction import final_answer
from groupwise.tasks.math.steps import show_steps
from groupwise.tasks.math.tutor import CORRECT, labelled_step, solution_steps
from groupwise.tasks.task import Example
from groupwise.types import Problem

log = logging.getLogger(__name__)

STEP_TASKS = ["solution", "finalization"]
"""The first has the model try with no step given, and the second with some."""

_REPLACED = ("example_type", "partial_solution", "is_correct", "wrong_step", "wrong_step_index")


def with_solutions(problems: Sequence[Problem]) -> list[Problem]:
    kept = [p for p in problems if p.answer is not None and solution_steps(Example.of(p))]
    if not kept:
        raise UsageError(
            "No row has both an answer and a model_solution. Use the attempts.jsonl of an "
            "evaluation, or map your columns, as in --columns model_solution=steps."
        )
    if len(kept) < len(problems):
        log.warning(
            "%d rows lack an answer or a model_solution, and are left out.",
            len(problems) - len(kept),
        )
    return kept


def find_wrong_steps(
    evaluator: Evaluator, problems: Sequence[Problem], cache: ResultCache
) -> list[Row]:
    """A row for the tutor task from each problem. One that stays undecided has no label."""

    def work(start: int, chunk: Sequence[Problem]) -> list[Row]:
        verdicts = _search(evaluator, chunk, start)
        return [
            with_results(
                with_each_image(_problem_columns(problem), RowImage.stored),
                {
                    "example_type": "tutor",
                    "is_correct": step == CORRECT,
                    "wrong_step": None if isinstance(step, str) else step or None,
                    "failure": step if isinstance(step, str) else None,
                    "labelled_step": labelled_step(Example.of(problem)),
                },
            )
            | {
                f"original_{n}": value
                for n, value in problem.columns.items()
                if fold(n) in _REPLACED
            }
            for problem, step in zip(chunk, verdicts, strict=True)
        ]

    return evaluator.in_chunks(cache, problems, 1, work)


def step_metrics(rows: Sequence[Row]) -> dict[str, Any]:
    """`accuracy` is the agreement with the rows' own labels, where both say something."""
    verdicts = [CORRECT if row["is_correct"] else row["wrong_step"] for row in rows]
    labels = [row["labelled_step"] for row in rows]
    agreed = [
        a == b for a, b in zip(verdicts, labels, strict=True) if a is not None and b is not None
    ]
    return {
        "n": len(rows),
        "accuracy": mean(agreed),
        "compared": len(agreed),
        "right_answers": verdicts.count(CORRECT),
        "undecided": verdicts.count(None),
        "wrong_steps": {step: verdicts.count(step) for step in sorted(set(filter(None, verdicts)))},
    }


def _search(
    evaluator: Evaluator, problems: Sequence[Problem], start: int
) -> list[int | str | None]:
    """Return for each problem its wrong step, `CORRECT`, a failure's words, or None if undecided.

    All problems go a step further together, so that each round is one batch.
    """
    config, steps = evaluator.config, [solution_steps(Example.of(problem)) for problem in problems]
    grader = evaluator.grader
    verdicts: dict[int, int | str | None] = {}
    for index, problem in enumerate(problems):
        answer = final_answer("\n".join(steps[index]), config)
        if answer and grader.same_answer(answer, problem.answer or ""):
            verdicts[index] = CORRECT

    for given in count():
        verdicts = {
            i: given for i, solution in enumerate(steps) if len(solution) == given
        } | verdicts
        if not (waiting := [index for index in range(len(problems)) if index not in verdicts]):
            break
        rows = [_continuation(problems[index], steps[index][:given]) for index in waiting]
        label = f"Continuing {len(rows)} solutions from step {given}"
        graded = evaluator.sample_and_grade(grader.build_prompts(rows), start * 1000 + given, label)
        for index, attempts in zip(waiting, graded.rows(evaluator.samples), strict=True):
            if not any(row["correct"] for row in attempts):
                failure = next(filter(None, (row["failure"] for row in attempts)), None)
                # If the model fails with no step given, a failure after one says nothing of it.
                verdicts[index] = failure or given or None
    return [verdicts[index] for index in range(len(problems))]


def _continuation(problem: Problem, given: Sequence[str]) -> Problem:
    task = {"example_type": STEP_TASKS[bool(given)], "partial_solution": show_steps(given)}
    return replace(problem, columns=_problem_columns(problem) | task)


def _problem_columns(problem: Problem) -> Row:
    return {name: value for name, value in problem.columns.items() if fold(name) not in _REPLACED}
