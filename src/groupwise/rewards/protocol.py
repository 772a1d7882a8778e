"""The one form that every reward takes: a rule, a user's function, a model or a task."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from groupwise.rewards.builtin import Attempt
from groupwise.rewards.scores import Assessment, Scores
from groupwise.rewards.values import RewardValue
from groupwise.types import Group


@dataclass
class Context:
    """What a reward function may read about the run, and what it may log to it."""

    step: int = 0
    steps: int = 0
    epoch: float = 0.0
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns.setdefault(column, []).extend(values)


Finish = Callable[[Sequence[Assessment]], Sequence[RewardValue]]
"""Given what the environment found in the attempts, waits for a value for each."""


class Reward(Protocol):
    def __call__(self, attempts: Sequence[Attempt], context: Context, /) -> Finish:
        """Start on a batch. All rewards are started before any is waited for."""


ScoreGroups = Callable[[Sequence[Group], Context], Scores]
"""`Environment.score`, here or shared among ranks."""
