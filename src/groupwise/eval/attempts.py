"""Graded attempts as rows, and the figures that a run's evaluations and `eval` share."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from groupwise.algorithm.advantages import judged, mean
from groupwise.algorithm.intervals import accuracy_interval
from groupwise.rewards.answers.equivalence import near_number
from groupwise.rewards.builtin import Attempt, exact_format
from groupwise.rewards.scores import Score

NEAR = Fraction(1, 10)
"""A number this close to the gold one, as a share of it, is partly right."""

Attempts = Sequence[dict[str, Any]]
"""One problem's rows."""


def attempt_row(attempt: Attempt, score: Score) -> dict[str, Any]:
    completion, problem = attempt.completion, attempt.group.problem
    return {
        "completion": completion.text,
        "prefill": attempt.group.prefill,
        "finish_reason": completion.finish_reason,
        "tokens": len(completion.ids) or None,
        "gold": problem.answer,
        "extracted": score.answer,
        "correct": score.correct,
        "well_formed": bool(
            score.components.get("format") if problem.task else exact_format(attempt)
        ),
        "reward": score.reward,
        "components": score.components,
        "failure": score.failure,
        "timed_out": score.timed_out,
    }


def accuracy_metrics(problems: Sequence[Attempts]) -> dict[str, Any]:
    rates = judged(mean(row["correct"] for row in each) for each in problems)
    return {
        "n": len(rates) or len(problems),
        "accuracy": mean(rates),
        "interval": accuracy_interval(rates) if rates else None,
    }


def main_metrics(problems: Sequence[Attempts]) -> dict[str, Any]:
    graded = graded_only(problems)
    # A server's failure leaves a row with no text, which says nothing of the model.
    written = [
        [row for row in each if row["completion"] or not row["failure"]] for each in problems
    ]
    rows = [row for each in written for row in each]
    figures = accuracy_metrics(problems) | {
        "reward": mean(mean(row["reward"] for row in each) for each in problems),
        "truncated": mean(row["finish_reason"] == "length" for row in rows) or 0.0,
        "completion_length": mean(row["tokens"] for row in rows),
        "partial_accuracy": mean(mean(map(_is_near, each)) for each in graded),
        "format_accuracy": mean(row["well_formed"] for row in rows),
    }
    if any(len(each) > 1 for each in problems):
        figures["any_attempt"] = {
            "accuracy": mean(any(row["correct"] for row in each) for each in graded),
            "partial_accuracy": mean(any(map(_is_near, each)) for each in graded),
            "format_accuracy": mean(
                any(r["well_formed"] for r in each) for each in written if each
            ),
        }
    return figures


def graded_only(problems: Sequence[Attempts]) -> list[Attempts]:
    """The attempts that were found right or wrong, of the problems that have any."""
    return [own for each in problems if (own := [r for r in each if r["correct"] is not None])]


def _is_near(row: dict[str, Any]) -> bool:
    return bool(row["correct"]) or near_number(row["extracted"], row["gold"], NEAR)
