"""Did the model improve? The answer and what qualifies it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from groupwise.runs.diagnoses import advise, diagnose
from groupwise.runs.evaluation import (
    EvaluationRecord,
    Mismatch,
    compare,
    compare_if_matched,
    compare_sets,
    counted_ids,
    left_out_of,
    since_warm_up,
)
from groupwise.runs.logs import Record, rl_steps
from groupwise.runs.wording import describe_change, describe_left_out, describe_smallest_gain

NOTABLE_TRUNCATION = 0.1
_FORMAT = " (answers that were cut off, or in a form that could not be read)"
_OF_BEST = ("before", "after_sft", "after", "change", "set_changes", "verdict")


def summarize(
    metrics: Sequence[Record], evaluations: Sequence[EvaluationRecord], warm_up: str | None = None
) -> dict[str, Any]:
    """Return the contents of summary.json. `warm_up` is a command, if the rows allow one."""
    seconds = [step["step_seconds"] for step in metrics] + [
        e.totals["seconds"] for e in evaluations
    ]
    summary: dict[str, Any] = {
        "steps": len(metrics),
        "seconds": sum(seconds),
        "metric": metrics[-1]["metric"] if metrics else None,
        **(_results(evaluations) if evaluations else {}),
    }
    verdict = _verdict(summary) if summary.get("change") else _why_unknown(evaluations)
    if not summary.get("change") and (lost := lost_sets(summary)):
        verdict += f" It got worse on {' and '.join(lost)}."
    credit = _credit(summary, "Distillation" if metrics and "teacher_kl" in metrics[-1] else "RL")
    losses = [
        f"On {name}, {change['measure']} moved by {describe_change(change, change['measure'])}."
        for name, change in lost_sets(summary).items()
    ]
    summary["verdict"] = " ".join([verdict, *losses, *credit, *_caveats(summary, metrics)])
    summary["diagnoses"] = list(map(asdict, diagnose(metrics, evaluations, warm_up)))
    summary["advice"] = advise(summary, metrics)
    return summary


def lost_sets(summary: Record) -> dict[str, Record]:
    """Return the change on each further held-out set on which the model clearly got worse."""
    changes = summary.get("set_changes", {})
    return {
        name: change for name, change in changes.items() if change and change["interval"][1] < 0
    }


def best_summary(
    best: Record | None, metrics: Sequence[Record], evaluations: Sequence[EvaluationRecord]
) -> Record | None:
    """Return best.json with what those weights score on the problems that did not choose them."""
    record = next((r for r in evaluations if best and r.step == best["step"]), None)
    if not (best and record and best.get("chosen_on")) or best.get("is_orphan"):
        return best
    results = summary_of(record.as_chosen(), metrics, evaluations)
    return {**best, **{key: results[key] for key in _OF_BEST if key in results}}


def summary_of(
    record: EvaluationRecord, metrics: Sequence[Record], evaluations: Sequence[EvaluationRecord]
) -> dict[str, Any]:
    """Return the results and the verdict that a run would have if `record` were its last."""
    ends = (evaluations[0], since_warm_up(evaluations)[0])
    earlier = {end.step: end for end in ends if end.step < record.step}
    return summarize(metrics[: record.step], [*earlier.values(), record])


def _counted_totals(record: EvaluationRecord, other: EvaluationRecord) -> dict[str, Any]:
    """Return a record's totals on the problems that its comparison with `other` counts."""
    totals = dict(record.on(counted_ids(record, other) or record.problems).totals)
    sets = {name: _counted_totals(part, other.sets[name]) for name, part in record.sets.items()}
    return totals | ({"sets": sets} if sets else {})


def _results(evaluations: Sequence[EvaluationRecord]) -> dict[str, Any]:
    """Return the first and the last evaluation, any between the stages, and their changes."""
    before, warm, after = evaluations[0], since_warm_up(evaluations)[0], evaluations[-1]
    results: dict[str, Any] = {
        "metric": after.metric,
        "before": _counted_totals(before, after),
        "after": _counted_totals(after, before),
        "change": None,
    }
    if after is not before:
        results["change"] = compare_if_matched(before, after)
        results["reward_changes"] = {
            name: compare_if_matched(before, after, reward=name) for name in after.reward_names
        }
        results["set_changes"] = compare_sets(before, after)
    if warm is not before:
        warm = after if warm is after else replace(warm, left_out=left_out_of(before, after))
        results["after_sft"] = _counted_totals(warm, after)
        results["sft_change"] = compare_if_matched(before, warm)
        results["rl_change"] = None if warm is after else compare_if_matched(warm, after)
    return results


def _why_unknown(evaluations: Sequence[EvaluationRecord]) -> str:
    """Return the verdict of a run that has no change to show."""
    unknown = "Whether the model improved is not known"
    if len(evaluations) == 1:
        return f"{unknown} yet: it has not been evaluated again."
    if evaluations:
        try:
            compare(evaluations[0], evaluations[-1])
        except Mismatch as mismatch:
            return f"{unknown}: {mismatch}. Compare the two models with `groupwise eval --against`."
        first, last = evaluations[0], evaluations[-1]
        if len(counted_ids(first, last)) < 2:
            left_out = describe_left_out(Counter(left_out_of(first, last).values()))
            return (
                f"{unknown}: that takes two or more distinct held-out problems. {left_out}".strip()
            )
        if last.totals["grader_failures"]:
            return f"{unknown}: a grader failed on too many replies."
        return f"{unknown}: give eval_data that the rewards can judge."
    return f"{unknown}: no problems were held out. Give eval_data, or a holdout such as 0.2."


def _verdict(summary: Record) -> str:
    change = summary["change"]
    (low, high), measure = change["interval"], change["measure"]
    if low > 0:
        lead, before_losses = "The model improved", "but got worse on"
    elif high < 0:
        lead, before_losses = "The model got worse", "also on"
    else:
        lead, before_losses = "No clear change", "and it got worse on"
    detail = ""
    # After a warm-up, nearly any later gain could be put down to the form that it taught.
    if "format" in change and not summary.get("rl_change"):
        correctness, form = change["correctness"], change["format"]
        if form["mean"] or (change["mean"] and summary["before"]["numeric"]):
            if low > 0 and correctness["interval"][0] <= 0 and form["mean"] >= correctness["mean"]:
                lead = "The model improved in format, but not clearly in correctness"
            detail = (
                f" Correctness accounts for {describe_change(correctness)}, and format for "
                f"{100 * form['mean']:+.1f} points{_FORMAT * bool(form['mean'])}."
            )
    if (wins := _side_by_side_wins(summary["after"], measure)) is not None:
        detail = (
            f" Judged side by side in both orders, it wins {wins:.1%} against the untrained "
            "model, where 50% is a tie."
        )
    if lost := lost_sets(summary):
        lead += f", {before_losses} {' and '.join(lost)}"
    return f"{lead}: held-out {measure} moved by {describe_change(change, measure)}.{detail}"


def _side_by_side_wins(after: Record, measure: str) -> float | None:
    """Return the share of wins over the untrained model, if the measure rests on such a judge."""
    ranked = after.get("side_by_side", ())
    name = ranked[0] if ranked and measure == "reward" else measure
    return after["reward_means"][name] if name in ranked else None


def _credit(summary: Record, later: str) -> list[str]:
    """Say what each stage gave, so that RL never takes the warm-up's credit."""
    if not (warm := summary.get("sft_change")):
        return []
    if not (added := summary["rl_change"]):
        is_all = summary["after"]["step"] == summary["after_sft"]["step"]
        return ["That is all the supervised warm-up's doing."] * is_all
    (low, high), measure = added["interval"], added["measure"]
    did = "added" if low > 0 else "made it worse, by" if high < 0 else "added nothing clear:"
    form = added.get("format", {}).get("mean")
    of_form = f", of which format accounts for {100 * form:+.1f} points{_FORMAT}" if form else ""
    return [
        f"The warm-up gave {describe_change(warm, measure)}.",
        f"{later} {did} {describe_change(added, measure)}{of_form}.",
    ]


def _describe_basis(change: Record, summary: Record) -> str:
    """Say how many problems the change rests on, if some were not graded."""
    basis = f"so this rests on the {change['n']} problems that were graded both times."
    if failures := sum(summary[side]["grader_failures"] for side in ("before", "after")):
        return f"A grader failed on {failures} held-out replies, {basis}"
    return f"{change['ungraded']} problems were not graded, {basis}" if change["ungraded"] else ""


def _caveats(summary: Record, metrics: Sequence[Record]) -> list[str]:
    caveats = []
    steps = rl_steps(metrics)
    if steps and all(step["flat_groups"] == 1 and "teacher_kl" not in step for step in steps):
        caveats.append(
            "In every group all completions had the same reward, so there was nothing to learn "
            "from: use `groupwise samples` to see whether the rewards fit the data."
        )
    if change := summary.get("change"):
        sentences = (
            _describe_basis(change, summary),
            describe_left_out(change["left_out"]),
            "" if change["interval"][0] > 0 else describe_smallest_gain(change),
        )
        caveats += filter(None, sentences)
        if (looks := summary["after"].get("looks", 1)) > 1:
            caveats.append(
                f"A callback could have stopped the run at any of {looks} evaluations, so the "
                "interval is widened to hold for all of them."
            )
    cut = summary.get("before", {}).get("truncated", 0)
    if cut > NOTABLE_TRUNCATION and not (metrics and metrics[-1]["short_answers"]):
        caveats.append(
            f"Before training, {cut:.0%} of answers were cut off, so some of any gain may be "
            "brevity alone: raise eval_max_completion_length to find out."
        )
    return caveats
