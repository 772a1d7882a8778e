"""An environment decides what the model is asked, what counts as success, and the reward."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from groupwise.config import Config
from groupwise.errors import GraderError, UsageError
from groupwise.rewards.answers.equivalence import (
    near_number,
    plain_number,
    same_answer,
    same_number,
)
from groupwise.rewards.answers.extraction import numbers_in
from groupwise.rewards.builtin import Attempt, accuracy, exact_format
from groupwise.rewards.loading import FORMAT_REWARDS
from groupwise.rewards.markup import response_of
from groupwise.rewards.protocol import Context, Reward
from groupwise.rewards.scores import Assessment, Score, Scores
from groupwise.rewards.values import RewardValue
from groupwise.rollout.rendering import conversation
from groupwise.types import Completion, Group, Problem

log = logging.getLogger(__name__)

NEAR = Fraction(1, 10)
"""A number this close to the gold one, as a share of it, is partly right."""


class Environment:
    """The default: one turn, on the row's own prompt, and right if its answer is the gold one."""

    def __init__(self, config: Config, rewards: Mapping[str, Reward]) -> None:
        self._config, self._rewards = config, rewards
        weights = config.reward_weights or [1.0] * len(rewards)
        self._weights = dict(zip(rewards, weights, strict=True))

    def build_prompts(self, problems: Sequence[Problem], *, drop: bool = False) -> list[Problem]:
        """The problems as the model is to see them. With `drop`, unfit ones are left out."""
        return list(problems)

    def trainable(self, problems: list[Problem]) -> list[Problem]:
        """Those that some reward can score."""
        answered = [problem for problem in problems if problem.answer is not None]
        missing = len(problems) - len(answered)
        if not missing or "accuracy" not in self._config.rewards:
            return problems
        if not answered:
            columns = ", ".join(map(str, problems[0].columns))
            raise UsageError(
                f"The accuracy reward needs answers, but no row has one; the columns are: "
                f"{columns}. Add an answer column, or choose other rewards."
            )
        only_accuracy = self._config.rewards == ["accuracy"]
        fate = "are left out" if only_accuracy else "get only the other rewards"
        log.warning("%d of %d problems have no answer, and %s.", missing, len(problems), fate)
        return answered if only_accuracy else problems

    def score(self, groups: Sequence[Group], context: Context) -> Scores:
        attempts = [Attempt(g, each, self._config) for g in groups for each in g.completions]
        started = {name: reward(attempts, context) for name, reward in self._rewards.items()}
        assessments, failure = self.assess(groups, attempts), None
        values: dict[str, Sequence[RewardValue]] = {}
        for name, finish in started.items():
            try:
                values[name] = finish(assessments)
            except GraderError as error:
                values[name], failure = [None] * len(attempts), str(error)
        for name, column in context.columns.items():
            if len(column) != len(attempts):
                raise UsageError(
                    f"log_extra({name!r}) got {len(column)} values for {len(attempts)} "
                    "completions. Give one each."
                )

        scores = [
            Score(
                values={name: column[index] for name, column in values.items()},
                weights=self._weights,
                extra={name: column[index] for name, column in context.columns.items()},
                **vars(replace(found, failure=found.failure or failure)),
            )
            for index, found in enumerate(assessments)
        ]
        if failures := [score.failure for score in scores if score.failure]:
            log.warning(
                "A grader failed on %d of %d completions, which are left out rather than counted "
                "wrong. %s",
                len(failures),
                len(scores),
                failures[0],
            )
        each = iter(scores)
        return [[next(each) for _ in group.completions] for group in groups]

    def assess(self, groups: Sequence[Group], attempts: Sequence[Attempt]) -> list[Assessment]:
        """For each attempt, which are the groups' completions in order."""
        return [
            Assessment(
                answer=each.answer,
                correct=accuracy(each),
                well_formed=bool(exact_format(each)),
                format_error=accuracy(each) == 0 and _may_be_misread(each),
                failure=str(each.checked) if isinstance(each.checked, GraderError) else None,
                timed_out=each.checked == "timeout",
            )
            for each in attempts
        ]

    def asks_for_format(self, problems: Sequence[Problem]) -> bool:
        """Whether a reward or a prompt calls for tags."""
        messages = (message for each in problems for message in conversation(each, self._config))
        tag = f"<{self._config.answer_tag}>"
        return bool(FORMAT_REWARDS & self._rewards.keys()) or any(
            tag in message["content"] for message in messages
        )

    def same_answer(self, first: str, second: str) -> bool:
        return same_answer(first, second, self._config.answer_tolerance)

    def is_near(self, answer: str | None, gold: str | None) -> bool:
        return near_number(answer, gold, NEAR)

    def can_vote(self, task: str | None) -> bool:
        """Whether the commonest of several attempts' answers means anything."""
        return True

    def training_columns(self, group: Group, each: Completion, score: Score) -> dict[str, Any]:
        """What an evaluation adds to an attempt's row, so that it can be trained on."""
        if score.correct is None:
            return {}
        solution = response_of(Attempt(group, each, self._config).reply, self._config.reasoning_tag)
        return {"model_solution": solution, "is_correct": bool(score.correct)}


def _may_be_misread(attempt: Attempt) -> bool:
    problem, written = attempt.group.problem, numbers_in(attempt.completion.text)
    gold = problem.answer or ""
    if attempt.answer is None or (not written and plain_number(gold) is not None):
        return True
    asked = " ".join(message["content"] for message in problem.messages)
    return any(same_number(number, gold) for number in written - numbers_in(asked))
