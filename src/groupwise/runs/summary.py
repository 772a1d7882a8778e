"""Did the model improve? The answer in numbers and in words."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from groupwise.runs.diagnoses import diagnose
from groupwise.runs.evidence import Record, held_out_score, paired_change

NOTABLE_TRUNCATION = 0.1


def summarize(metrics: Sequence[Record], evaluations: Sequence[Record]) -> dict[str, Any]:
    """The contents of summary.json."""
    summary: dict[str, Any] = {
        "steps": len(metrics),
        "seconds": sum(m["step_seconds"] for m in metrics) + sum(e["seconds"] for e in evaluations),
    }
    if evaluations:
        before, after = evaluations[0], evaluations[-1]
        summary |= {"before": _totals(before), "after": _totals(after)}
        summary["change"] = paired_change(before, after) if after is not before else None
    summary["verdict"] = " ".join([_verdict(summary), *_caveats(summary, metrics)])
    summary["diagnoses"] = [asdict(each) for each in diagnose(metrics, evaluations)]
    return summary


def describe_evaluation(metrics: Record) -> str:
    if metrics["accuracy"] is not None:
        low, high = metrics["interval"]
        lead = f"{metrics['accuracy']:.1%} right (95% interval {low:.1%} to {high:.1%})"
    else:
        lead = "no score" if metrics["reward"] is None else f"reward {metrics['reward']:.3f}"
    text = f"{lead} on {metrics['n']} problems; {metrics['truncated']:.1%} cut off"
    if metrics["completion_length"] is not None:
        text += f", {metrics['completion_length']:.0f} tokens on average"
    if failures := metrics.get("grader_failures"):
        text += f"; {failures} not graded"
    return text


def describe_lenient(metrics: Record) -> Iterator[str]:
    """Near misses and form, where tags were asked for; and the best of several attempts."""
    labels = {"partial_accuracy": "within 10%"}
    if metrics.get("format_asked"):
        labels["format_accuracy"] = "well formed"
        yield _shares(metrics, labels)
    if best := metrics.get("any_attempt"):
        yield "in any attempt: " + _shares(best, {"accuracy": "right"} | labels)


def _shares(metrics: Record, labels: dict[str, str]) -> str:
    known = {label: metrics[key] for key, label in labels.items() if metrics[key] is not None}
    return ", ".join(f"{share:.1%} {label}" for label, share in known.items()) or "not judged"


def describe_score(value: float | None) -> str:
    return "not judged" if value is None else f"{value:.4g}"


def describe_rewards(sample: Record) -> str:
    """A row of samples.jsonl, without its texts."""

    marks = sample.get("components", {})
    # Of a mix's rewards, those of the other tasks have nothing to say.
    said = {k: v for k, v in sample["rewards"].items() if v is not None or not marks} | marks
    each = ", ".join(f"{name} {describe_score(value)}" for name, value in said.items())
    parts = [f"Reward {describe_score(sample['reward'])} ({each})"]
    if sample["gold"] is not None:
        read = "no answer" if sample["extracted"] is None else repr(sample["extracted"])
        parts.append(f"read {read} for {sample['gold']!r}")
    parts.append(f"{sample['tokens']} tokens" + ", cut off" * (sample["finish_reason"] == "length"))
    return "; ".join([*parts, *filter(None, [sample.get("failure")])])


def describe_best(summary: Record) -> str | None:
    """What best/ holds, unless that is the result itself."""
    if not (best := summary.get("best")) or best["step"] == summary["steps"]:
        return None
    style = ".3f" if summary["before"]["accuracy"] is None else ".1%"
    beaten = best["score"] <= (held_out_score(summary["before"]) or 0.0)
    fact = f"best/ has step {best['step']}. It scored {best['score']:{style}}"
    if beaten:
        return f"{fact}, no more than the untrained model."
    return f"{fact}. It was chosen for that score, so expect a little less on new problems."


def describe_change(change: Record, measure: str = "accuracy") -> str:
    mean, (low, high) = change["mean"], change["interval"]
    if measure == "accuracy":
        return f"{100 * mean:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    return f"{mean:+.3f} (95% interval {low:+.3f} to {high:+.3f})"


def _totals(evaluation: Record) -> dict[str, Any]:
    per_problem = ("correct", "rewards", "slips")
    return {key: value for key, value in evaluation.items() if key not in per_problem}


def _verdict(summary: Record) -> str:
    if summary.get("after", {}).get("step") == 0:
        return "Whether the model improved is not known yet: it has not been evaluated again."
    if not (change := summary.get("change")):
        return "Whether the model improved is not known: give eval_data that the rewards can judge."
    (low, high), measure = change["interval"], change["measure"]
    lead = (
        "The model improved"
        if low > 0
        else "The model got worse"
        if high < 0
        else "No clear change"
    )
    split = ""
    if "format" in change and (change["format"]["mean"] or change["mean"]):
        correctness, form = change["correctness"], change["format"]
        if low > 0 and correctness["interval"][0] <= 0 and form["mean"] >= correctness["mean"]:
            lead = "The model improved in format, but not clearly in correctness"
        split = (
            f" Correctness accounts for {describe_change(correctness)}, and format for "
            f"{100 * form['mean']:+.1f}."
        )
    return f"{lead}: held-out {measure} moved by {describe_change(change, measure)}.{split}"


def _caveats(summary: Record, metrics: Sequence[Record]) -> list[str]:
    caveats = []
    if metrics and all(step["flat_groups"] == 1 for step in metrics):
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
