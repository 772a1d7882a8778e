"""95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence

Z = statistics.NormalDist().inv_cdf(0.975)


def accuracy_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's interval for the mean of per-problem scores. Conservative if they are fractions."""
    n, mean = len(scores), statistics.fmean(scores)
    centre = (mean + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * math.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return max(0.0, centre - half), min(1.0, centre + half)


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The normal approximation, for the mean of two or more values."""
    mean = statistics.fmean(values)
    half = Z * statistics.stdev(values) / math.sqrt(len(values))
    return mean - half, mean + half


def change_interval(changes: Sequence[float]) -> tuple[float, float]:
    """For the change in accuracy, from each problem's own change.

    One imagined gain and one imagined loss are added, so that a few problems that all moved the
    same way do not give an interval of no width.
    """
    low, high = mean_interval([*changes, 1.0, -1.0])
    return max(-1.0, low), min(1.0, high)


def reward_change_interval(changes: Sequence[float]) -> tuple[float, float]:
    """The same for a reward of any scale: the imagined pair is as large as a typical change."""
    moved = [change for change in changes if change]
    typical = math.hypot(*moved) / math.sqrt(len(moved) or 1)
    return mean_interval([*changes, typical, -typical])
