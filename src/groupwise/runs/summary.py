"""Did the model improve? The answer and what qualifies it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from groupwise.runs.diagnoses import diagnose
from groupwise.runs.evidence import (
    Record,
    change_between,
    metric_of,
    paired_change,
    rl_steps,
    set_changes,
    since_warm_up,
    totals,
)
from groupwise.runs.wording import describe_change

NOTABLE_TRUNCATION = 0.1


def summarize(
    metrics: Sequence[Record], evaluations: Sequence[Record], warm_up: str | None = None
) -> dict[str, Any]:
    """The contents of summary.json."""
    summary: dict[str, Any] = {
        "steps": len(metrics),
        "seconds": sum(m["step_seconds"] for m in metrics) + sum(e["seconds"] for e in evaluations),
        "metric": metrics[-1].get("metric") if metrics else None,
    }
    if evaluations:
        before, after = evaluations[0], evaluations[-1]
        summary |= {"metric": metric_of(after), "before": totals(before), "after": totals(after)}
        summary["change"] = None
        if after is not before:
            summary["change"] = paired_change(before, after)
            summary["reward_changes"] = {
                name: change_between(before.get("by_reward", {}).get(name, ()), values, "reward")
                for name, values in after.get("by_reward", {}).items()
                if before.get("comparable", True)
            }
            summary["set_changes"] = set_changes(before, after)
        if (warm := since_warm_up(evaluations)[0]) is not before:
            summary["after_sft"], summary["sft_change"] = totals(warm), paired_change(before, warm)
            summary["rl_change"] = None if warm is after else paired_change(warm, after)
    credit = _credit(summary, "Distillation" if metrics and "teacher_kl" in metrics[-1] else "RL")
    summary["verdict"] = " ".join([_verdict(summary), *credit, *_caveats(summary, metrics)])
    summary["diagnoses"] = [asdict(each) for each in diagnose(metrics, evaluations, warm_up)]
    return summary


def _verdict(summary: Record) -> str:
    if summary.get("after", {}).get("step") == 0:
        return "Whether the model improved is not known yet: it has not been evaluated again."
    if not summary.get("before", {}).get("comparable", True):
        return (
            "Whether the model improved is not known: the rewards may have changed since the first "
            "evaluation, whose replies cannot be graded again. Compare the two models "
            "with `groupwise eval --against`."
        )
    if not (change := summary.get("change")):
        if summary.get("after", {}).get("grader_failures"):
            return "Whether the model improved is not known: a grader failed on too many replies."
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
    is_numeric = summary["before"].get("numeric", True)
    # After a warm-up, nearly any later gain could be put down to the form that it taught.
    is_one_stage = not summary.get("rl_change")
    if (
        is_one_stage
        and "format" in change
        and (change["format"]["mean"] or (change["mean"] and is_numeric))
    ):
        correctness, form = change["correctness"], change["format"]
        if low > 0 and correctness["interval"][0] <= 0 and form["mean"] >= correctness["mean"]:
            lead = "The model improved in format, but not clearly in correctness"
        split = (
            f" Correctness accounts for {describe_change(correctness)}, and format for "
            f"{100 * form['mean']:+.1f}."
        )
    if measure in (ranked := summary["after"].get("side_by_side", ())) or (
        ranked and measure == "reward"
    ):
        wins = summary["after"]["reward_means"][measure if measure in ranked else ranked[0]]
        if wins is not None:
            split = (
                f" Judged side by side in both orders, it wins {wins:.1%} against the untrained "
                "model, where 50% is a tie."
            )
    return f"{lead}: held-out {measure} moved by {describe_change(change, measure)}.{split}"


def _credit(summary: Record, later: str) -> list[str]:
    """What each stage gave, so that RL never takes the warm-up's credit."""
    if not (warm := summary.get("sft_change")):
        return []
    if not (added := summary["rl_change"]):
        is_all = summary["after"]["step"] == summary["after_sft"]["step"]
        return ["That is all the supervised warm-up's doing."] * is_all
    (low, high), measure = added["interval"], added["measure"]
    did = "added" if low > 0 else "made it worse, by" if high < 0 else "added nothing clear:"
    form = added.get("format", {}).get("mean")
    of_form = f", of which format accounts for {100 * form:+.1f}" if form else ""
    return [
        f"The warm-up gave {describe_change(warm, measure)}.",
        f"{later} {did} {describe_change(added, measure)}{of_form}.",
    ]


def _caveats(summary: Record, metrics: Sequence[Record]) -> list[str]:
    caveats = []
    steps = rl_steps(metrics)
    if steps and all(step["flat_groups"] == 1 and "teacher_kl" not in step for step in steps):
        caveats.append(
            "In every group all completions had the same reward, so there was nothing to learn "
            "from: read samples.jsonl to see whether the rewards fit the data."
        )
    change = summary.get("change")
    failures = change and sum(
        summary[side].get("grader_failures", 0) for side in ("before", "after")
    )
    if change and failures:
        caveats.append(
            f"A grader failed on {failures} held-out replies, so this rests on the "
            f"{change['n']} problems that were graded both times."
        )
    cut = summary.get("before", {}).get("truncated", 0)
    if cut > NOTABLE_TRUNCATION and not (metrics and metrics[-1].get("short_answers")):
        caveats.append(
            f"Before training, {cut:.0%} of answers were cut off, so some of any gain may be "
            "brevity alone: raise eval_max_completion_length to find out."
        )
    return caveats
