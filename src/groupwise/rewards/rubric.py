"""A run's rewards and weights, applied to groups of completions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from groupwise.config import Config
from groupwise.errors import GraderError, UsageError
from groupwise.rewards.builtin import Attempt, accuracy
from groupwise.rewards.custom import Context
from groupwise.rewards.loading import FORMAT_REWARDS, Judge, resolve
from groupwise.rewards.scores import Score
from groupwise.rewards.values import RewardValue
from groupwise.rollout.rendering import conversation
from groupwise.tasks.prompts import pose
from groupwise.tasks.suite import Suite, TaskResult
from groupwise.tasks.task import Task
from groupwise.types import Group, Problem

log = logging.getLogger(__name__)


class Rubric:
    def __init__(self, options: Config) -> None:
        self.options = options
        self._sources: dict[str, Judge | Task] = {}
        for reward in options.rewards:
            name, source = resolve(reward, options)
            if isinstance(source, Task) and name in self._sources:
                raise UsageError(f"Two rewards are called {name}. Name each task once.")
            unique, copies = name, 1
            while unique in self._sources:
                copies += 1
                unique = f"{name}_{copies}"
            self._sources[unique] = source
        weights = options.reward_weights or [1.0] * len(options.rewards)
        self._weights = dict(zip(self._sources, weights, strict=True))
        self._suite = Suite([s for s in self._sources.values() if isinstance(s, Task)], options)
        self.tasks = self._suite.tasks
        self.only_accuracy = options.rewards == ["accuracy"]
        self.has_accuracy = "accuracy" in options.rewards

    def pose(self, problems: Sequence[Problem], *, drop: bool = False) -> list[Problem]:
        """The problems as the model is to see them: with tasks, in their prompts."""
        if not (self.tasks and problems):
            return list(problems)
        return pose(problems, self.tasks, self.options.system_prompt, drop=drop)

    def asks_for_format(self, problems: Sequence[Problem]) -> bool:
        """Whether a task, a reward or a prompt calls for tags."""
        options = self.options
        messages = (message for each in problems for message in conversation(each, options))
        return bool(self.tasks or FORMAT_REWARDS & self._sources.keys()) or any(
            f"<{options.answer_tag}>" in message["content"] for message in messages
        )

    def score(self, groups: Sequence[Group], context: Context | None = None) -> list[list[Score]]:
        context = context or Context()
        attempts = [Attempt(g, each, self.options) for g in groups for each in g.completions]
        # All are started before any is waited for.
        started = {
            name: source(attempts, context)
            for name, source in self._sources.items()
            if not isinstance(source, Task)
        }
        results = self._suite.mark(groups) if self.tasks else [None] * len(attempts)
        verdicts: dict[str, Sequence[RewardValue]] = {}
        failure = None
        for name, finish in started.items():
            try:
                verdicts[name] = finish()
            except GraderError as error:
                verdicts[name], failure = [None] * len(attempts), str(error)
        for name, column in context.columns.items():
            if len(column) != len(attempts):
                raise UsageError(
                    f"log_extra({name!r}) got {len(column)} values for {len(attempts)} "
                    "completions. Give one each."
                )

        scores = [
            self._score(
                attempt,
                marking,
                {name: values[index] for name, values in verdicts.items()},
                {name: values[index] for name, values in context.columns.items()},
                failure,
            )
            for index, (attempt, marking) in enumerate(zip(attempts, results, strict=True))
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

    def _score(
        self,
        attempt: Attempt,
        marking: TaskResult | None,
        said: dict[str, RewardValue],
        extra: dict[str, Any],
        failure: str | None,
    ) -> Score:
        score = Score({name: said.get(name) for name in self._sources}, self._weights, extra=extra)
        if marking:
            return replace(
                score,
                verdicts={**score.verdicts, marking.task.name: marking.reward},
                answer=marking.answer,
                correct=None if marking.correct is None else float(marking.correct),
                components={} if marking.failure else marking.marks,
                failure=marking.failure or failure,
                timed_out=marking.case.timed_out,
            )
        checked = attempt.checked
        return replace(
            score,
            answer=attempt.answer,
            correct=accuracy(attempt),
            failure=str(checked) if isinstance(checked, GraderError) else failure,
            timed_out=checked == "timeout",
        )
