"""A run's rewards and weights, applied to groups of completions."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from groupwise.algorithm.advantages import judged
from groupwise.config import RewardOptions, TagOptions
from groupwise.errors import UsageError, suggestion
from groupwise.records import Group
from groupwise.rewards.builtin import BUILT_IN, Attempt, accuracy
from groupwise.rewards.custom import Context, call_reward, load_function

Judge = Callable[[Sequence[Attempt], Context], list[float | None]]


@dataclass(frozen=True)
class Score:
    reward: float | None
    """The weighted sum of the rewards that gave a verdict; None if none did."""
    rewards: dict[str, float | None]
    answer: str | None
    correct: float | None
    """Measured whenever the row has an answer, whether or not `accuracy` is a reward."""
    extra: dict[str, Any]


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are there."""
    present = judged(values)
    return statistics.fmean(present) if present else None


class Rubric:
    def __init__(self, options: RewardOptions, tags: TagOptions) -> None:
        self._tags = tags
        self._weights = options.reward_weights or [1.0] * len(options.rewards)
        self._judges: dict[str, Judge] = {}
        for reward in options.rewards:
            name, judge = _resolve(reward)
            unique, copies = name, 1
            while unique in self._judges:
                copies += 1
                unique = f"{name}_{copies}"
            self._judges[unique] = judge
        self.only_accuracy = options.rewards == ["accuracy"]
        self.has_accuracy = "accuracy" in options.rewards

    def score(self, groups: Sequence[Group], context: Context | None = None) -> list[list[Score]]:
        context = context or Context()
        attempts = [Attempt(g, each, self._tags) for g in groups for each in g.completions]
        verdicts = {name: judge(attempts, context) for name, judge in self._judges.items()}
        for name, column in context.columns.items():
            if len(column) != len(attempts):
                raise UsageError(
                    f"log_extra({name!r}) got {len(column)} values for {len(attempts)} "
                    "completions. Give one each."
                )

        def score(index: int, attempt: Attempt) -> Score:
            rewards = {name: values[index] for name, values in verdicts.items()}
            pairs = zip(self._weights, rewards.values(), strict=True)
            terms = [weight * value for weight, value in pairs if value is not None]
            extra = {name: values[index] for name, values in context.columns.items()}
            total = sum(terms) if terms else None
            return Score(total, rewards, attempt.answer, accuracy(attempt), extra)

        scores = (score(index, attempt) for index, attempt in enumerate(attempts))
        return [[next(scores) for _ in group.completions] for group in groups]


def _resolve(reward: str | Callable[..., Any]) -> tuple[str, Judge]:
    if callable(reward):
        name = getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__)
        return name, partial(call_reward, name, reward)
    if reward in BUILT_IN:
        return reward, lambda attempts, _: [BUILT_IN[reward](attempt) for attempt in attempts]
    if ":" not in reward:
        raise UsageError(
            f"There is no reward {reward!r}.{suggestion(reward, BUILT_IN)} Choose from "
            f"{', '.join(BUILT_IN)}, or name your own as path/to/file.py:function."
        )
    name = reward.rpartition(":")[2]
    return name, partial(call_reward, name, load_function(reward))
