"""What a report says of its runs, drawn from their logs."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter, methodcaller
from typing import Any, Self

from groupwise.config.recipe import as_recipe
from groupwise.runs.evaluation import Change, EvaluationRecord, compare_if_matched, held_out_score
from groupwise.runs.folder import RunFolder, recipe_text
from groupwise.runs.logs import Record, mean_of
from groupwise.runs.report import browser, charts
from groupwise.runs.report.rewards import RewardTally, RewardView
from groupwise.runs.samples import Evaluated, is_relative, sampled_steps, training_groups
from groupwise.runs.summary import summarize
from groupwise.runs.wording import describe_changes, rewards_beside_metric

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
class ReportedRun:
    """One run's logs, and the views of them that the page shows."""

    name: str
    folder: RunFolder
    finished: bool
    summary: Record
    metrics: Sequence[Record]
    evaluations: Sequence[EvaluationRecord]
    rewards: Sequence[RewardView]
    selection: browser.GroupSelection

    @classmethod
    def of(cls, run: RunFolder, name: str, colour: int, budget: int) -> Self:
        """`budget` is for its training groups, in characters."""
        finished = (run.path / "summary.json").exists()
        metrics, evaluations = run.metrics, run.evaluation_records
        summary = summarize(metrics, evaluations) | (run.summary if finished else {})
        tally = RewardTally()
        selection = browser.GroupSelection(sampled_steps(metrics), summary["metric"], budget)
        for group in training_groups(run, len(metrics)):
            selection.add(group)
            for sample in group:
                tally.add(sample)
        rewards = tally.views(len(metrics), colour)
        return cls(name, run, finished, summary, metrics, evaluations, rewards, selection)

    @property
    def last_step(self) -> int:
        """The step at which it is planned to end."""
        return int(self.folder.config.steps + self.folder.record["sft_steps"])

    @property
    def recipe(self) -> str:
        return recipe_text(self.folder)

    @property
    def changes(self) -> list[tuple[int, str]]:
        changes = self.folder.record["changes"]
        return [(change["step"], describe_changes(change["options"])) for change in changes]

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


def held_out_views(runs: Sequence[ReportedRun], budget: int) -> list[browser.Json]:
    """Return each run beside the first, and then each run's sets before and after training."""
    sides = list(_sides(runs))
    return [
        {"title": title, **browser.held_out_view(before, after, labels, budget // len(sides))}
        for title, before, after, labels in sides
    ]


def _sides(
    runs: Sequence[ReportedRun],
) -> Iterator[tuple[str, Evaluated | None, Evaluated, tuple[str, str]]]:
    """Yield a title, two evaluations that have replies to the same problems, and their labels."""
    ends = {
        (run.name, name): Evaluated.read(run.folder, [run.evaluations[0], last], name)
        for run in runs
        for last in run.evaluations[-1:]
        for name in (None, *last.sets)
    }
    first = runs[0].name
    for (run, name), (_, ours) in ends.items():
        _, theirs = ends.get((first, name), (None, None))
        if run != first and theirs and ours.replies.keys() & theirs.replies.keys():
            title = f"{run} beside {first}" + (f", on the set {name}" if name else "")
            yield title, theirs, ours, (first, run)
    for (run, name), (before, after) in ends.items():
        if not after.replies:
            continue
        title = f"{run}, before and after" + (f", on the set {name}" if name else "")
        if after.step:
            yield title, before, after, ("Before training", f"After step {after.step}")
        else:
            yield title, None, after, ("", "Before training")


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
    return None if is_relative(ours) else compare_if_matched(ours, theirs)


def _series(records: Sequence[Record], pick: Callable[[Record], Any]) -> dict[int, Any]:
    return {record["step"]: pick(record) for record in records if pick(record) is not None}
