"""What a report says of its runs, drawn from their logs."""

import heapq
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, Self

import numpy as np

from groupwise.recipe import as_recipe
from groupwise.runs.evidence import Record, paired_change
from groupwise.runs.folder import Run, read_log
from groupwise.runs.report import charts
from groupwise.runs.summary import summarize

BROWSED_STEPS = 12
BROWSED_GROUPS = 8
HELD_OUT_EXAMPLES = 8
OUTLIERS = 3
OUTLYING_DEVIATIONS = 3

_SHARES = {
    "accuracy": "Accuracy of training samples",
    "flat_groups": "Flat groups",
    "truncated": "Completions cut off",
}
_AMOUNTS = {
    "reward": "Reward",
    "completion_length": "Tokens in a completion",
    "entropy": "Entropy",
    "kl": "KL to the reference",
    "grad_norm": "Gradient norm",
}


@dataclass(frozen=True)
class RewardView:
    name: str
    mean: float
    deviation: float
    histogram: charts.Histogram
    curve: charts.Curve | None
    outlier_count: int
    outliers: list[Record]
    """The samples that lie furthest from the mean."""


@dataclass(frozen=True)
class Story:
    """One run."""

    name: str
    run: Run
    finished: bool
    summary: Record
    metrics: Sequence[Record]
    evaluations: Sequence[Record]

    @classmethod
    def of(cls, run: Run, name: str) -> Self:
        metrics, evaluations = run.metrics, run.evaluations
        finished = (run.path / "summary.json").exists()
        summary = (run.summary if finished else {}) | summarize(metrics, evaluations)
        return cls(name, run, finished, summary, metrics, evaluations)

    @property
    def recipe(self) -> str:
        return (self.run.path / "config.yaml").read_text("utf-8")

    def rewards(self, colour: int) -> list[RewardView]:
        values: dict[str, list[tuple[int, float]]] = {}
        for sample in read_log(self.run, "samples"):
            for name, value in sample["rewards"].items():
                if value is not None:
                    values.setdefault(name, []).append((sample["step"], value))
        return [self._reward(name, np.array(pairs), colour) for name, pairs in values.items()]

    def _reward(self, name: str, pairs: Any, colour: int) -> RewardView:
        steps, values = pairs.T
        mean, deviation = float(values.mean()), float(values.std())
        early = steps <= (steps[0] + steps[-1]) / 2

        def distance(sample: Record) -> float:
            value = sample["rewards"].get(name)
            return 0.0 if value is None else float(abs(value - mean))

        far = int((abs(values - mean) > max(OUTLYING_DEVIATIONS * deviation, 1e-9)).sum())
        means = _series(self.metrics, lambda step: step["rewards"].get(name))
        return RewardView(
            name,
            mean,
            deviation,
            charts.histogram(values[early].tolist(), values[~early].tolist()),
            charts.curve("Mean by step", [means], int(steps[-1]), first_colour=colour),
            far,
            heapq.nlargest(min(far, OUTLIERS), read_log(self.run, "samples"), key=distance),
        )

    def groups(self) -> dict[int, list[list[Record]]]:
        """Some evenly spaced steps, each with its first groups, each with its best first."""
        sampled = [step["step"] for step in self.metrics if not step.get("reused")]
        places = np.linspace(0, len(sampled) - 1, min(len(sampled), BROWSED_STEPS))
        shown: dict[int, list[list[Record]]] = {sampled[round(at)]: [] for at in places}
        log = read_log(self.run, "samples")
        for (step, number), samples in groupby(log, itemgetter("step", "group")):
            if step in shown and number < BROWSED_GROUPS:
                shown[step].append(sorted(samples, key=lambda each: -(each.get("advantage") or 0)))
        return shown

    def examples(self) -> list[tuple[Record, Record]]:
        """The first held-out problems' first and latest answers."""
        answers: dict[int, list[Record]] = {}
        for sample in read_log(self.run, "eval_samples"):
            if sample["group"] < HELD_OUT_EXAMPLES:
                answers.setdefault(sample["group"], []).append(sample)
        return [(samples[0], samples[-1]) for samples in answers.values() if samples[1:]]


def curves(stories: Sequence[Story]) -> list[charts.Curve]:
    steps = max(1, *(len(story.metrics) for story in stories))
    held_out = [story.evaluations for story in stories]
    made = [
        charts.curve(
            "Held-out accuracy, with its 95% interval",
            [_series(records, itemgetter("accuracy")) for records in held_out],
            steps,
            share=True,
            intervals=[_series(records, itemgetter("interval")) for records in held_out],
        )
    ]
    for key, title in (_SHARES | _AMOUNTS).items():
        series = [_series(story.metrics, itemgetter(key)) for story in stories]
        made.append(charts.curve(title, series, steps, share=key in _SHARES))
    return [each for each in made if each]


def differing_options(stories: Sequence[Story]) -> dict[str, list[str]]:
    recipes = [as_recipe(story.run.config) for story in stories]
    return {
        name: [json.dumps(recipe[name], ensure_ascii=False, default=str) for recipe in recipes]
        for name in recipes[0]
        if name != "output" and any(recipe[name] != recipes[0][name] for recipe in recipes)
    }


def against(first: Story, other: Story) -> Record | None:
    """The paired difference of two runs' latest evaluations, if they measured the same."""

    def problems(story: Story) -> list[tuple[Any, Any]]:
        samples = read_log(story.run, "eval_samples")
        return [(sample["prompt"], sample["gold"]) for sample in samples if sample["step"] == 0]

    if other is first or not (first.evaluations and other.evaluations):
        return None
    if problems(first) != problems(other):
        return None
    change = paired_change(first.evaluations[-1], other.evaluations[-1])
    same_rewards = not {"rewards", "reward_weights"} & differing_options([first, other]).keys()
    return change if change and (change["measure"] == "accuracy" or same_rewards) else None


def _series(records: Sequence[Record], pick: Callable[[Record], Any]) -> dict[int, Any]:
    return {record["step"]: pick(record) for record in records if pick(record) is not None}
