"""How much better each completion did than the rest of its group."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal

Rewards = Sequence[float | None]
"""A group's rewards. None marks a completion that no reward judged."""

STD_FLOOR = 1e-4


def judged(rewards: Iterable[float | None]) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def is_flat(rewards: Rewards) -> bool:
    """Whether the group has no winner. Sums such as 0.1 + 0.2 and 0.3 count as equal."""
    values = judged(rewards)
    return not values or math.isclose(min(values), max(values), rel_tol=1e-12)


def group_advantages(
    groups: Sequence[Rewards], scaling: Literal["group", "batch", "none"]
) -> list[list[float]]:
    """Centre and scale the rewards. Flat groups and unjudged completions get exactly 0."""
    batch_std = _std(judged(reward for group in groups for reward in group))
    advantages = []
    for rewards in groups:
        if is_flat(rewards):
            advantages.append([0.0] * len(rewards))
            continue
        values = judged(rewards)
        mean = statistics.fmean(values)
        scale = {"group": _std(values) + STD_FLOOR, "batch": batch_std + STD_FLOOR, "none": 1.0}
        advantages.append([0.0 if r is None else (r - mean) / scale[scaling] for r in rewards])
    return advantages


def _std(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0
