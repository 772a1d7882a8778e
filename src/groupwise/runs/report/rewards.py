"""Each reward's values over a run's training samples: its curve, distribution and outliers."""

import heapq
from array import array
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from groupwise.runs.logs import Record
from groupwise.runs.report import charts

OUTLIERS = 3
OUTLYING_DEVIATIONS = 3

Key = tuple[str, ...]
"""A reward's name, or a task's and its component's."""


@dataclass(frozen=True)
class RewardView:
    name: str
    mean: float
    deviation: float
    histogram: charts.Histogram
    curve: charts.Curve | None
    outlier_count: int
    outliers: list[tuple[float, Record]]
    """The values that lie furthest from the mean, with their samples."""
    components: list["RewardView"]


class _Values:
    """One reward's values. Of the samples, it keeps only those with the highest and the lowest."""

    def __init__(self) -> None:
        self.steps, self.values = array("q"), array("d")
        self._highest: list[tuple[float, int, Record]] = []
        self._lowest: list[tuple[float, int, Record]] = []

    def add(self, value: float, sample: Record) -> None:
        for heap, rank in ((self._highest, value), (self._lowest, -value)):
            if len(heap) < OUTLIERS:
                heapq.heappush(heap, (rank, len(self.values), sample))
            elif rank > heap[0][0]:
                heapq.heapreplace(heap, (rank, len(self.values), sample))
        self.steps.append(sample["step"])
        self.values.append(value)

    def extremes(self) -> dict[int, Record]:
        """Return the kept samples, by their place in `values`."""
        return {index: sample for _, index, sample in (*self._highest, *self._lowest)}


class RewardTally:
    """Takes a run's samples one at a time, since they may not all fit in memory."""

    def __init__(self) -> None:
        self._by_key = defaultdict[Key, _Values](_Values)

    def add(self, sample: Record) -> None:
        for name, value in sample["rewards"].items():
            if value is not None:
                self._by_key[(name,)].add(value, sample)
        for name, mark in sample.get("components", {}).items():
            self._by_key[sample["task"], name].add(mark, sample)

    def views(self, last_step: int, colour: int, parent: Key = ()) -> list[RewardView]:
        """Return each reward, with a task's components inside its own."""
        return [self._view(key, last_step, colour) for key in self._by_key if key[:-1] == parent]

    def _view(self, key: Key, last_step: int, colour: int) -> RewardView:
        tally = self._by_key[key]
        steps, values = np.array(tally.steps), np.array(tally.values)
        mean, deviation = float(values.mean()), float(values.std())
        distances = np.abs(values - mean)
        is_outlier = distances > max(OUTLYING_DEVIATIONS * deviation, 1e-9)
        extremes = tally.extremes()
        furthest = sorted(extremes, key=lambda index: (-distances[index], index))[:OUTLIERS]

        sums, counts = np.bincount(steps, values), np.bincount(steps)
        means = {int(step): float(sums[step] / counts[step]) for step in np.flatnonzero(counts)}
        is_early = steps <= (steps[0] + steps[-1]) / 2
        return RewardView(
            name=key[-1],
            mean=mean,
            deviation=deviation,
            histogram=charts.histogram(values[is_early].tolist(), values[~is_early].tolist()),
            curve=charts.curve("Mean by step", [means], last_step, first_colour=colour),
            outlier_count=int(is_outlier.sum()),
            outliers=[(tally.values[i], extremes[i]) for i in furthest if is_outlier[i]],
            components=self.views(last_step, colour, key),
        )
