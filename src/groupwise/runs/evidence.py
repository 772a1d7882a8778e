"""Statistics drawn from a run's logs, for the verdict, the diagnoses and the report."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from groupwise.algorithm.advantages import mean
from groupwise.algorithm.intervals import change_interval, reward_change_interval

Record = Mapping[str, Any]
"""A line of a log. One from an earlier release may lack fields."""
PER_PROBLEM = ("correct", "rewards", "slips", "by_reward")


def mean_of(records: Sequence[Record], key: str) -> float | None:
    return mean(record.get(key) for record in records)


def rl_steps(metrics: Sequence[Record]) -> list[Record]:
    return [step for step in metrics if not step.get("sft")]


def since_warm_up(evaluations: Sequence[Record]) -> Sequence[Record]:
    """From the one that RL started at."""
    return evaluations[next((i for i, e in enumerate(evaluations) if e.get("after_sft")), 0) :]


def prompt_text(sample: Record) -> str:
    prompt = sample["prompt"]
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt)


def metric_of(evaluation: Record) -> str:
    """Before it was recorded, it was accuracy wherever the problems had answers."""
    usual = "reward" if evaluation["accuracy"] is None else "accuracy"
    return str(evaluation.get("metric", usual))


def held_out_score(evaluation: Record) -> float | None:
    if not evaluation.get("comparable", True):
        return None
    score: float | None = evaluation["score" if "score" in evaluation else metric_of(evaluation)]
    return score


def totals(evaluation: Record) -> dict[str, Any]:
    """An evaluation without its values for each problem."""
    own = {key: value for key, value in evaluation.items() if key not in PER_PROBLEM}
    sets = {name: totals(each) for name, each in evaluation.get("sets", {}).items()}
    named = {"metric": metric_of(evaluation), "score": held_out_score(evaluation)}
    return named | own | ({"sets": sets} if sets else {})


def value_of(attempt: Record, metric: str) -> float | None:
    """The metric's value for one reply."""
    key = {"accuracy": "correct", "reward": "reward"}.get(metric)
    value: float | None = attempt.get(key) if key else attempt.get("rewards", {}).get(metric)
    return value


def per_problem(evaluation: Record, metric: str) -> Sequence[float | None]:
    key = {"accuracy": "correct", "reward": "rewards"}.get(metric)
    return list(evaluation[key] if key else evaluation.get("by_reward", {}).get(metric, []))


def paired_change(
    before: Record, after: Record, metric: str | None = None
) -> dict[str, Any] | None:
    """The change in the metric, problem by problem. None if the two cannot be compared."""
    metric = metric or metric_of(after)
    change = change_between(per_problem(before, metric), per_problem(after, metric), metric)
    if not (change and before.get("comparable", True)):
        return None
    return change | (_by_kind(before, after) if metric == "accuracy" else {})


def change_between(
    before: Sequence[float | None], after: Sequence[float | None], metric: str
) -> dict[str, Any] | None:
    pairs = zip(before, after, strict=False)
    changes = [new - old for old, new in pairs if old is not None and new is not None]
    if len(changes) < 2:
        return None
    interval = (change_interval if metric == "accuracy" else reward_change_interval)(changes)
    return {
        "measure": metric,
        "mean": statistics.fmean(changes),
        "interval": interval,
        "n": len(changes),
    }


def set_changes(before: Record, after: Record) -> dict[str, dict[str, Any] | None]:
    """For each further held-out set."""
    sets = after.get("sets", {})
    return {name: paired_change(before["sets"][name], own) for name, own in sets.items()}


def _by_kind(before: Record, after: Record) -> dict[str, Any]:
    """Split a change in accuracy. It is one of format where the wrong side was a slip of form."""
    if "slips" not in before or "slips" not in after:
        return {}
    columns = before["correct"], after["correct"], before["slips"], after["slips"]
    changes = [
        (new - old, slipped_before or slipped_after)
        for old, new, slipped_before, slipped_after in zip(*columns, strict=False)
        if old is not None and new is not None
    ]
    kinds = {
        "correctness": [0.0 if slip else change for change, slip in changes],
        "format": [change if slip else 0.0 for change, slip in changes],
    }
    return {
        kind: {"mean": statistics.fmean(values), "interval": change_interval(values)}
        for kind, values in kinds.items()
    }
