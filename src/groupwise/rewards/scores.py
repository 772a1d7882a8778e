"""What the rewards said of one completion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from groupwise.algorithm.advantages import is_flat, mean
from groupwise.rewards.values import RewardValue
from groupwise.types import Steps


@dataclass(frozen=True)
class Score:
    verdicts: Mapping[str, RewardValue]
    weights: Mapping[str, float]
    answer: str | None = None
    correct: float | None = None
    """Measured whenever the row has an answer, whether or not `accuracy` is a reward."""
    extra: dict[str, Any] = field(default_factory=dict)
    components: Mapping[str, float] = field(default_factory=dict)
    """Its task's marks."""
    failure: str | None = None
    """Why a grader gave no verdict. What the others gave would rank it as wrong, so it has none."""
    timed_out: bool = False
    """Checking its answer took too long, which counts as wrong."""

    @property
    def rewards(self) -> dict[str, float | None]:
        """Each reward as a number. Scored steps stand as their mean."""
        return {
            name: mean(score for _, score in verdict) if isinstance(verdict, tuple) else verdict
            for name, verdict in self.verdicts.items()
        }

    @property
    def steps(self) -> dict[str, Steps]:
        verdicts = {} if self.failure else self.verdicts
        return {name: steps for name, steps in verdicts.items() if isinstance(steps, tuple)}

    @property
    def reward(self) -> float | None:
        """The weighted sum of the rewards that gave a verdict; None if none did."""
        return self._weighted(self.rewards)

    @property
    def outcome(self) -> float | None:
        """The same without scored steps, which are credited token by token."""
        return self._weighted({n: v for n, v in self.verdicts.items() if not isinstance(v, tuple)})

    def _weighted(self, values: Mapping[str, float | None]) -> float | None:
        terms = [self.weights[name] * value for name, value in values.items() if value is not None]
        return sum(terms) if terms and not self.failure else None


def has_zero_variance(group: Sequence[Score]) -> bool:
    """Whether the group is flat: no completion, and no step, beat another."""
    names = {name for score in group for name in score.steps if score.weights[name]}
    return is_flat([score.outcome for score in group]) and all(
        is_flat([value for score in group for _, value in score.steps.get(name, ())])
        for name in names
    )
