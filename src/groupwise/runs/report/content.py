"""What a report says of its runs, drawn from their logs."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter, methodcaller
from typing import Any, Self

import numpy as np

from groupwise.config.recipe import as_recipe
from groupwise.runs.evidence import Record, mean_of, paired_change
from groupwise.runs.folder import Run, read_log
from groupwise.runs.report import charts
from groupwise.runs.summary import summarize

BROWSED_STEPS = 12
BROWSED_GROUPS = 8
HELD_OUT_EXAMPLES = 8
OUTLIERS = 3
OUTLYING_DEVIATIONS = 3

Key = tuple[str, ...]
"""A reward's name, or a task's and its component's."""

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
    "stage": "Stage of the curriculum",
}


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
        """Each reward, with a task's components inside its own."""
        values: dict[Key, list[tuple[int, float]]] = {}
        for sample in read_log(self.run, "samples"):
            for key, value in _values(sample).items():
                values.setdefault(key, []).append((sample["step"], value))
        spreads = {key: np.array(pairs)[:, 1] for key, pairs in values.items()}
        moments = {key: (float(each.mean()), float(each.std())) for key, each in spreads.items()}

        outliers: dict[Key, list[tuple[float, Record]]] = {key: [] for key in values}
        counts = Counter[Key]()
        for sample in read_log(self.run, "samples"):
            for key, value in _values(sample).items():
                mean, deviation = moments[key]
                if abs(value - mean) > max(OUTLYING_DEVIATIONS * deviation, 1e-9):
                    counts[key] += 1
                    furthest = sorted(
                        [*outliers[key], (value, sample)], key=lambda p: -abs(p[0] - mean)
                    )
                    outliers[key] = furthest[:OUTLIERS]

        def view(key: Key) -> RewardView:
            steps, each = np.array(values[key]).T
            early = steps <= (steps[0] + steps[-1]) / 2
            means = {int(step): float(each[steps == step].mean()) for step in np.unique(steps)}
            return RewardView(
                key[-1],
                *moments[key],
                charts.histogram(each[early].tolist(), each[~early].tolist()),
                charts.curve("Mean by step", [means], len(self.metrics) or 1, first_colour=colour),
                counts[key],
                outliers[key],
                [view(other) for other in values if other[:-1] == key],
            )

        return [view(key) for key in values if len(key) == 1]

    def tasks(self) -> dict[str, list[float | None]]:
        """For each task: its completions, their accuracy, and held-out accuracy then and now."""
        names = dict.fromkeys(name for step in self.metrics for name in step.get("tasks", ()))
        table = {}
        for name in names:
            own = [
                step["tasks"][name]
                for step in self.metrics
                if name in step["tasks"] and not step["reused"]
            ]
            ends: list[Record] = [
                self.evaluations[end]["tasks"].get(name, {}) if self.evaluations else {}
                for end in (0, -1)
            ]
            table[name] = [
                sum(step["completions"] for step in own),
                mean_of(own, "accuracy"),
                *(end.get("accuracy") for end in ends),
            ]
        return table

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
        return [(own[0], own[-1]) for own in answers.values() if own[0]["step"] < own[-1]["step"]]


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
        series = [_series(story.metrics, methodcaller("get", key)) for story in stories]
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


def _values(sample: Record) -> dict[Key, float]:
    rewards = {(name,): value for name, value in sample["rewards"].items() if value is not None}
    marks = sample.get("components", {})
    return {**rewards, **{(sample["task"], name): mark for name, mark in marks.items()}}


def _series(records: Sequence[Record], pick: Callable[[Record], Any]) -> dict[int, Any]:
    return {record["step"]: pick(record) for record in records if pick(record) is not None}
