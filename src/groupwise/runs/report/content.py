"""What a report says of its runs, drawn from their logs."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from operator import itemgetter, methodcaller
from typing import Any, Self

import numpy as np

from groupwise.config.recipe import as_recipe
from groupwise.runs.evaluation import (
    Change,
    EvaluationRecord,
    compare_if_matched,
    counted_ids,
    held_out_score,
)
from groupwise.runs.folder import RunFolder, held_out_samples, read_log, recipe_text
from groupwise.runs.logs import Record, mean_of, rl_steps
from groupwise.runs.report import charts
from groupwise.runs.samples import training_groups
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
class ReportedRun:
    """One run's logs, and the views of them that the page shows."""

    name: str
    folder: RunFolder
    finished: bool
    summary: Record
    metrics: Sequence[Record]
    evaluations: Sequence[EvaluationRecord]

    @classmethod
    def of(cls, run: RunFolder, name: str) -> Self:
        metrics, evaluations = run.metrics, run.evaluation_records
        finished = (run.path / "summary.json").exists()
        summary = summarize(metrics, evaluations) | (run.summary if finished else {})
        return cls(name, run, finished, summary, metrics, evaluations)

    @property
    def recipe(self) -> str:
        return recipe_text(self.folder)

    @property
    def changes(self) -> list[tuple[int, str]]:
        changes = self.folder.record["changes"]
        return [(change["step"], describe_changes(change["options"])) for change in changes]

    def rewards(self, colour: int) -> list[RewardView]:
        """Each reward, with a task's components inside its own."""
        values: dict[Key, list[tuple[int, float]]] = {}
        for sample in read_log(self.folder, "samples"):
            for key, value in _values(sample).items():
                values.setdefault(key, []).append((sample["step"], value))
        spreads = {key: np.array(pairs)[:, 1] for key, pairs in values.items()}
        moments = {key: (float(array.mean()), float(array.std())) for key, array in spreads.items()}

        outliers: dict[Key, list[tuple[float, Record]]] = {key: [] for key in values}
        counts = Counter[Key]()
        for sample in read_log(self.folder, "samples"):
            for key, value in _values(sample).items():
                mean, deviation = moments[key]
                if abs(value - mean) > max(OUTLYING_DEVIATIONS * deviation, 1e-9):
                    counts[key] += 1
                    furthest = sorted(
                        [*outliers[key], (value, sample)], key=lambda p: -abs(p[0] - mean)
                    )
                    outliers[key] = furthest[:OUTLIERS]

        def view(key: Key) -> RewardView:
            steps, scores = np.array(values[key]).T
            early = steps <= (steps[0] + steps[-1]) / 2
            means = {int(step): float(scores[steps == step].mean()) for step in np.unique(steps)}
            return RewardView(
                key[-1],
                *moments[key],
                charts.histogram(scores[early].tolist(), scores[~early].tolist()),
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
            batches = [
                step["tasks"][name]
                for step in self.metrics
                if name in step["tasks"] and not step["reused"]
            ]
            ends: list[Record] = [
                self.evaluations[end].totals["tasks"].get(name, {}) if self.evaluations else {}
                for end in (0, -1)
            ]
            table[name] = [
                sum(step["completions"] for step in batches),
                mean_of(batches, "accuracy"),
                *(end.get("accuracy") for end in ends),
            ]
        return table

    def groups(self) -> dict[int, list[list[Record]]]:
        """Some evenly spaced steps, each with its first groups, each with its best first."""
        sampled = [step["step"] for step in rl_steps(self.metrics) if not step["reused"]]
        places = np.linspace(0, len(sampled) - 1, min(len(sampled), BROWSED_STEPS))
        shown: dict[int, list[list[Record]]] = {sampled[round(at)]: [] for at in places}
        for group in training_groups(self.folder, len(self.metrics)):
            if (step := group[0]["step"]) in shown and group[0]["group"] < BROWSED_GROUPS:
                shown[step].append(sorted(group, key=lambda sample: -(sample["advantage"] or 0)))
        return shown

    def replies(self) -> Replies | None:
        """Pair the first and the latest replies: gains and losses by turns, then reworded ones."""
        samples = held_out_samples(self.folder)
        if not self.evaluations[1:] or {0, self.evaluations[-1].step} - samples.keys():
            return None
        first, last = self.evaluations[0], self.evaluations[-1]
        if not compare_if_matched(first, last):
            return None
        before, after = (_first_replies(record, samples[record.step]) for record in (first, last))

        def change(problem_id: str) -> float:
            old, new = (record.problems[problem_id].value(last.metric) for record in (first, last))
            return 0.0 if old is None or new is None else new - old

        pairs = [(change(key), before[key], after[key]) for key in counted_ids(first, last)]
        pairs.sort(key=lambda p: (-abs(p[0]), p[1]["completion"] == p[2]["completion"]))
        better, worse = [p for p in pairs if p[0] > 0], [p for p in pairs if p[0] < 0]
        moved = [pair for turn in zip_longest(better, worse) for pair in turn if pair]
        ordered = (moved + [p for p in pairs if not p[0]])[: HELD_OUT_EXAMPLES + FURTHER_EXAMPLES]
        shown, folded = ordered[:HELD_OUT_EXAMPLES], ordered[HELD_OUT_EXAMPLES:]
        return Replies(shown, folded, len(better), len(worse), len(pairs))


def held_out_curves(runs: Sequence[ReportedRun]) -> list[charts.Curve]:
    """Return the curves of the metric, of each further set, and of each reward."""
    steps = max(1, *(len(run.metrics) for run in runs))
    logs = [_curve(run.evaluations) for run in runs]
    lines = [line for log in logs for line in log]
    made = _metric_curves("Held-out", logs, steps)
    for name in dict.fromkeys(name for line in lines for name in line.get("sets", ())):
        with_set = [[line for line in log if name in line.get("sets", ())] for log in logs]
        of_set = [[line | line["sets"][name] for line in log] for log in with_set]
        made += _metric_curves(f"The set {name}:", of_set, steps)
    means = [[line["reward_means"] | {"step": line["step"]} for line in log] for log in logs]
    for name in dict.fromkeys(name for line in lines for name in rewards_beside_metric(line)):
        series = [_series(log, methodcaller("get", name)) for log in means]
        made.append(
            charts.curve(f"Held-out reward {name}", series, steps, intervals=[{}] * len(logs))
        )
    return _marked(made, runs)


def _curve(records: Sequence[EvaluationRecord]) -> list[dict[str, Any]]:
    """Return each evaluation's totals on the problems that they all have."""
    if not records:
        return []
    fewest = min(records, key=lambda record: len(record.problems))
    lines = [dict(r.on(fewest.problems).totals if fewest.is_partial else r.totals) for r in records]
    for name in fewest.sets:
        for line, part in zip(lines, _curve([r.sets[name] for r in records]), strict=True):
            line.setdefault("sets", {})[name] = part
    return lines


def _metric_curves(
    title: str, logs: Sequence[Sequence[Record]], steps: int
) -> list[charts.Curve | None]:
    """Return a curve for each metric, since runs that are compared may follow different ones."""
    made = []
    for metric in dict.fromkeys(log[-1]["metric"] for log in logs if log):
        following = [[line for line in log if line["metric"] == metric] for log in logs]
        is_share = metric == "accuracy"
        made.append(
            charts.curve(
                f"{title} {metric}, with its 95% interval",
                [_series(log, held_out_score) for log in following],
                steps,
                share=is_share,
                intervals=[_series(log, itemgetter("score_interval")) for log in following],
            )
        )
    return made


def curves(runs: Sequence[ReportedRun]) -> list[charts.Curve]:
    steps, made = max(1, *(len(run.metrics) for run in runs)), []
    losses = [{m["step"]: m["loss"] for m in s.metrics if m.get("sft") and m["loss"]} for s in runs]
    made.append(charts.curve("Loss of the warm-up", losses, steps))
    for key, title in (_SHARES | _AMOUNTS).items():
        series = [
            _series(run.metrics, methodcaller("get", key))
            if key != "accuracy" or run.summary["metric"] == "accuracy"
            else {}
            for run in runs
        ]
        made.append(charts.curve(title, series, steps, share=key in _SHARES))
    return _marked(made, runs)


def _marked(made: Sequence[charts.Curve | None], runs: Sequence[ReportedRun]) -> list[charts.Curve]:
    steps = [step for run in runs for step, _ in run.changes]
    steps += [s.summary["after_sft"]["step"] for s in runs if s.summary.get("rl_change")]
    return [replace(c, marks=[min(1, step / c.steps) for step in steps]) for c in made if c]


def differing_options(runs: Sequence[ReportedRun]) -> dict[str, list[str]]:
    recipes = [as_recipe(run.folder.config) for run in runs]
    return {
        name: [json.dumps(recipe[name], ensure_ascii=False, default=str) for recipe in recipes]
        for name in recipes[0]
        if name != "output" and any(recipe[name] != recipes[0][name] for recipe in recipes)
    }


def against(first: ReportedRun, other: ReportedRun) -> Change | None:
    """Return the paired difference of two runs' latest evaluations, if they measured the same."""
    if other is first or not (first.evaluations and other.evaluations):
        return None
    ours, theirs = first.evaluations[-1], other.evaluations[-1]
    if "side_by_side" in ours.totals and ours.metric != "accuracy":
        return None  # Each run was judged against its own untrained model.
    return compare_if_matched(ours, theirs)


def _first_replies(record: EvaluationRecord, samples: Sequence[Record]) -> dict[str, Record]:
    """Return the first saved reply to each of an evaluation's problems, by the problem's id."""
    ids, replies = list(record.problems), dict[str, Record]()
    for sample in samples:
        replies.setdefault(ids[sample["group"]], sample)
    return replies


def _values(sample: Record) -> dict[Key, float]:
    rewards = {(name,): value for name, value in sample["rewards"].items() if value is not None}
    marks = sample.get("components", {})
    return {**rewards, **{(sample["task"], name): mark for name, mark in marks.items()}}


def _series(records: Sequence[Record], pick: Callable[[Record], Any]) -> dict[int, Any]:
    return {record["step"]: pick(record) for record in records if pick(record) is not None}
