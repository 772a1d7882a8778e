"""Did the model improve? The answer in figures and in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from groupwise.algorithm.intervals import change_interval, mean_interval

Record = Mapping[str, Any]

NOTABLE_TRUNCATION = 0.1


def summarize(metrics: Sequence[Record], evaluations: Sequence[Record]) -> dict[str, Any]:
    """The contents of summary.json."""
    summary: dict[str, Any] = {
        "steps": len(metrics),
        "seconds": sum(m["step_seconds"] for m in metrics) + sum(e["seconds"] for e in evaluations),
    }
    if evaluations:
        before, after = evaluations[0], evaluations[-1]
        summary |= {"before": _figures(before), "after": _figures(after)}
        summary["change"] = _change(before, after)
    summary["verdict"] = " ".join([_verdict(summary), *_caveats(summary, metrics)])
    return summary


def describe_evaluation(figures: Record) -> str:
    if figures["accuracy"] is not None:
        low, high = figures["interval"]
        lead = f"{figures['accuracy']:.1%} right (95% interval {low:.1%} to {high:.1%})"
    else:
        lead = "no score" if figures["reward"] is None else f"reward {figures['reward']:.3f}"
    return (
        f"{lead} on {figures['n']} problems; {figures['truncated']:.1%} cut off, "
        f"{figures['completion_length']:.0f} tokens on average"
    )


def _figures(evaluation: Record) -> dict[str, Any]:
    return {key: value for key, value in evaluation.items() if key not in ("correct", "rewards")}


def _change(before: Record, after: Record) -> dict[str, Any] | None:
    """The paired change in accuracy or, where the problems have no answers, in reward."""
    for measure, key in (("accuracy", "correct"), ("reward", "rewards")):
        pairs = zip(before[key], after[key], strict=False)
        changes = [new - old for old, new in pairs if old is not None and new is not None]
        if len(changes) > 1:
            interval = (change_interval if measure == "accuracy" else mean_interval)(changes)
            return {"measure": measure, "mean": sum(changes) / len(changes), "interval": interval}
    return None


def _verdict(summary: Record) -> str:
    if not (change := summary.get("change")):
        return "Whether the model improved is not known: give eval_data that the rewards can judge."
    low, high = change["interval"]
    if change["measure"] == "accuracy":
        points = 100 * change["mean"]
        size = f"{points:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    else:
        size = f"{change['mean']:+.3f} (95% interval {low:+.3f} to {high:+.3f})"
    word = (
        "The model improved"
        if low > 0
        else "The model got worse"
        if high < 0
        else "No clear change"
    )
    return f"{word}: held-out {change['measure']} moved by {size}."


def _caveats(summary: Record, metrics: Sequence[Record]) -> list[str]:
    caveats = []
    if all(step["flat_groups"] == 1 for step in metrics):
        caveats.append(
            "In every group all completions had the same reward, so there was nothing to learn "
            "from: read samples.jsonl to see whether the rewards fit the data."
        )
    if "before" in summary and (cut := summary["before"]["truncated"]) > NOTABLE_TRUNCATION:
        caveats.append(
            f"Before training, {cut:.0%} of answers were cut off, so some of any gain may be "
            "brevity alone: raise eval_max_completion_length to find out."
        )
    return caveats
