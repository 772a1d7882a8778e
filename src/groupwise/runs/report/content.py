"""What a report says of its runs, drawn from their logs."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from operator import itemgetter, methodcaller
from typing import Any, Self

import numpy as np

from groupwise.config.recipe import as_recipe
from groupwise.runs.evidence import (
    Record,
    held_out_score,
    mean_of,
    metric_of,
    paired_change,
    per_problem,
    rl_steps,
)
from groupwise.runs.folder import Run, held_out_samples, read_log
from groupwise.runs.report import charts
from groupwise.runs.summary import summarize
from groupwise.runs.wording import describe_changes, rewards_beside_metric

BROWSED_STEPS = 12
BROWSED_GROUPS = 8
HELD_OUT_EXAMPLES = 12
FURTHER_EXAMPLES = 200
"""These are folded away."""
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
    "teacher_kl": "KL to the teacher",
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
class Replies:
    """The first and the latest replies to held-out problems, with how each one's score moved."""

    shown: list[tuple[float, Record, Record]]
    folded: list[tuple[float, Record, Record]]
    better: int
    worse: int
    total: int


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
        summary = summarize(metrics, evaluations) | (run.summary if finished else {})
        return cls(name, run, finished, summary, metrics, evaluations)

    @property
    def recipe(self) -> str:
        return (self.run.path / "config.yaml").read_text("utf-8")

    @property
    def changes(self) -> list[tuple[int, str]]:
        made = self.run.record.get("changes", ())
        return [(each["step"], describe_changes(each["options"])) for each in made]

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
        sampled = [step["step"] for step in rl_steps(self.metrics) if not step.get("reused")]
        places = np.linspace(0, len(sampled) - 1, min(len(sampled), BROWSED_STEPS))
        shown: dict[int, list[list[Record]]] = {sampled[round(at)]: [] for at in places}
        log = read_log(self.run, "samples")
        for (step, number), samples in groupby(log, itemgetter("step", "group")):
            if step in shown and number < BROWSED_GROUPS:
                shown[step].append(sorted(samples, key=lambda each: -(each.get("advantage") or 0)))
        return shown

    def replies(self) -> Replies | None:
        """Gains and losses come first, by turns. Then those whose words alone have changed."""
        samples = held_out_samples(self.run)
        if not self.evaluations[1:] or {0, self.evaluations[-1]["step"]} - samples.keys():
            return None
        ends, metric = (self.evaluations[0], self.evaluations[-1]), metric_of(self.evaluations[-1])
        old, new = (dict(enumerate(per_problem(end, metric))) for end in ends)
        before, after = ({s["group"]: s for s in reversed(samples[end["step"]])} for end in ends)

        def change(group: int) -> float:
            first, last = old.get(group), new.get(group)
            return 0.0 if first is None or last is None else last - first

        pairs = [(change(n), before[n], after[n]) for n in sorted(before.keys() & after.keys())]
        pairs.sort(key=lambda p: (-abs(p[0]), p[1]["completion"] == p[2]["completion"]))
        better, worse = [p for p in pairs if p[0] > 0], [p for p in pairs if p[0] < 0]
        moved = [pair for turn in zip_longest(better, worse) for pair in turn if pair]
        ordered = (moved + [p for p in pairs if not p[0]])[: HELD_OUT_EXAMPLES + FURTHER_EXAMPLES]
        shown, folded = ordered[:HELD_OUT_EXAMPLES], ordered[HELD_OUT_EXAMPLES:]
        return Replies(shown, folded, len(better), len(worse), len(pairs))


def held_out_curves(stories: Sequence[Story]) -> list[charts.Curve]:
    """The metric's, each further set's, and each reward's."""
    steps, logs = max(1, *(len(s.metrics) for s in stories)), [s.evaluations for s in stories]
    made = _metric_curves("Held-out", logs, steps)
    for name in dict.fromkeys(n for log in logs for each in log for n in each.get("sets", ())):
        own = [
            [
                each["sets"][name] | {"step": each["step"]}
                for each in log
                if name in each.get("sets", ())
            ]
            for log in logs
        ]
        made += _metric_curves(f"The set {name}:", own, steps)
    for name in dict.fromkeys(n for log in logs for e in log for n in rewards_beside_metric(e)):
        means = [
            [each.get("reward_means", {}) | {"step": each["step"]} for each in log] for log in logs
        ]
        series = [_series(own, methodcaller("get", name)) for own in means]
        made.append(
            charts.curve(f"Held-out reward {name}", series, steps, intervals=[{}] * len(logs))
        )
    return _marked(made, stories)


def _metric_curves(
    title: str, logs: Sequence[Sequence[Record]], steps: int
) -> list[charts.Curve | None]:
    """One for each metric, since runs that are compared may follow different ones."""
    made = []
    for metric in dict.fromkeys(metric_of(log[-1]) for log in logs if log):
        own = [[each for each in log if metric_of(each) == metric] for log in logs]
        is_share = metric == "accuracy"
        interval = methodcaller("get", "interval" if is_share else "score_interval")
        made.append(
            charts.curve(
                f"{title} {metric}, with its 95% interval",
                [_series(log, held_out_score) for log in own],
                steps,
                share=is_share,
                intervals=[_series(log, interval) for log in own],
            )
        )
    return made


def curves(stories: Sequence[Story]) -> list[charts.Curve]:
    steps, made = max(1, *(len(story.metrics) for story in stories)), []
    losses = [
        {m["step"]: m["loss"] for m in s.metrics if m.get("sft") and m["loss"]} for s in stories
    ]
    made.append(charts.curve("Loss of the warm-up", losses, steps))
    for key, title in (_SHARES | _AMOUNTS).items():
        series = [
            _series(story.metrics, methodcaller("get", key))
            if key != "accuracy" or story.summary["metric"] in (None, "accuracy")
            else {}
            for story in stories
        ]
        made.append(charts.curve(title, series, steps, share=key in _SHARES))
    return _marked(made, stories)


def _marked(made: Sequence[charts.Curve | None], stories: Sequence[Story]) -> list[charts.Curve]:
    steps = [step for story in stories for step, _ in story.changes]
    steps += [s.summary["after_sft"]["step"] for s in stories if s.summary.get("rl_change")]
    return [replace(each, marks=[min(1, s / each.steps) for s in steps]) for each in made if each]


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
        samples = held_out_samples(story.run).get(0, ())
        return [(sample["prompt"], sample["gold"]) for sample in samples]

    if other is first or not (first.evaluations and other.evaluations):
        return None
    if problems(first) != problems(other):
        return None
    ours, theirs = first.evaluations[-1], other.evaluations[-1]
    if (metric := metric_of(ours)) != metric_of(theirs):
        return None
    grading = {"rewards", "reward_weights", "rubric", "judge_model"}
    same_rewards = not grading & differing_options([first, other]).keys()
    is_same_scale = same_rewards and "side_by_side" not in ours
    return paired_change(ours, theirs) if metric == "accuracy" or is_same_scale else None


def _values(sample: Record) -> dict[Key, float]:
    rewards = {(name,): value for name, value in sample["rewards"].items() if value is not None}
    marks = sample.get("components", {})
    return {**rewards, **{(sample["task"], name): mark for name, mark in marks.items()}}


def _series(records: Sequence[Record], pick: Callable[[Record], Any]) -> dict[int, Any]:
    return {record["step"]: pick(record) for record in records if pick(record) is not None}
