"""Statistics drawn from a run's logs, for the verdict, the diagnoses and the report."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from groupwise.algorithm.advantages import mean
from groupwise.algorithm.intervals import change_interval, mean_interval

Record = Mapping[str, Any]
"""A line of a log. One from an earlier release may lack fields."""


def mean_of(records: Sequence[Record], key: str) -> float | None:
    return mean(record.get(key) for record in records)


def prompt_text(sample: Record) -> str:
    prompt = sample["prompt"]
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt)


def held_out_score(evaluation: Record) -> float | None:
    """Accuracy or, where the problems have no answers, reward."""
    score: float | None = evaluation["reward" if evaluation["accuracy"] is None else "accuracy"]
    return score


def paired_change(before: Record, after: Record) -> dict[str, Any] | None:
    """The change in accuracy or, where the problems have no answers, in reward."""
    for measure, key in (("accuracy", "correct"), ("reward", "rewards")):
        pairs = zip(before[key], after[key], strict=False)
        changes = [new - old for old, new in pairs if old is not None and new is not None]
        if len(changes) > 1:
            interval = (change_interval if measure == "accuracy" else mean_interval)(changes)
            change = {"measure": measure, "mean": statistics.fmean(changes), "interval": interval}
            return change | (_by_kind(before, after) if measure == "accuracy" else {})
    return None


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
