"""A run's figures as text, for the terminal, the report and the model card."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any

from groupwise.config import Config
from groupwise.runs.evaluation import held_out_score
from groupwise.runs.logs import Record, with_numbered_images
from groupwise.types import Message

LABELS_SHOWN = 12
CONFUSIONS_SHOWN = 3
LONGEST_QUOTE = 60
NOTABLE_GAP = 0.15
"""How far training accuracy must lie below the held-out figure to need explaining."""
FLAT = "all their replies got the same reward, so they teach nothing"

_LEFT_OUT = {
    "trained": "that were trained on",
    "repeat": "that repeat another",
    "unmatchable": "whose gold no reply can match",
    "chose": "that chose the weights",
}


def describe_evaluation(metrics: Record) -> str:
    problems = f"{metrics['n']} problem{'s' * (metrics['n'] != 1)}"
    text = f"{describe_result(metrics)} on {problems}; {metrics['truncated']:.1%} cut off"
    if metrics["completion_length"] is not None:
        text += f", {metrics['completion_length']:.0f} tokens on average"
    if failures := metrics.get("grader_failures"):
        text += f"; {failures} not graded"
    elif ungraded := metrics.get("ungraded"):
        text += f"; {ungraded} more problems were not graded"
    return text


def describe_result(metrics: Record) -> str:
    metric, score = metrics["metric"], held_out_score(metrics)
    if score is None:
        return "no score"
    if metric == "accuracy":
        low, high = metrics["interval"]
        return f"{score:.1%} right (95% interval {low:.1%} to {high:.1%})"
    if not metrics["score_interval"]:
        return f"{metric} {score:.3f}"
    low, high = metrics["score_interval"]
    return f"{metric} {score:.3f} (95% interval {low:.3f} to {high:.3f})"


def explain_step(metrics: Record, held_out: Record | None, config: Config) -> Iterator[str]:
    """Yield what a reader needs beside the first step's line. `held_out` is the last evaluation."""
    if "teacher_kl" not in metrics:
        yield f"flat is a share of the groups: {FLAT}."
    if not held_out or held_out["metric"] != "accuracy":
        return
    ours, theirs = metrics["accuracy"], held_out["accuracy"]
    if ours is None or theirs is None or ours > theirs - NOTABLE_GAP:
        return
    causes = [f"is on {config.groups_per_step} other problems"]
    if config.eval_preset == "greedy":
        causes.append(f"samples at temperature {config.temperature:g}, not greedily")
    if metrics["truncated"] and config.max_completion_length < config.answer_budget:
        causes.append(f"stops at {config.max_completion_length} tokens, not {config.answer_budget}")
    yield f"accuracy is below the held-out {theirs:.0%} because a step {'; '.join(causes)}."


def describe_each_reward(metrics: Record) -> Iterator[str]:
    """Yield a line with each reward's mean, unless the only reward is the metric over again."""
    if means := rewards_beside_metric(metrics):
        yield ", ".join(f"{name} {describe_score(value)}" for name, value in means.items())


def rewards_beside_metric(metrics: Record) -> dict[str, float | None]:
    means = metrics["reward_means"]
    return {} if list(means.values()) == [held_out_score(metrics)] else dict(means)


def describe_labels(after: Record, before: Record | None = None) -> Iterator[str]:
    """A table of the labels with the lowest accuracy, and the commonest confusions."""
    if not (labels := after.get("by_label")):
        return
    worst = sorted(labels, key=lambda name: (labels[name]["accuracy"], -labels[name]["n"]))
    shown, earlier = sorted(worst[:LABELS_SHOWN]), (before or {}).get("by_label")
    width = max(map(len, [*shown, "Label"]))
    yield f"{'Label':<{width}}  Replies  " + ("Before   After" if earlier else " Right") + "  Given"
    for name in shown:
        label, tables = labels[name], filter(None, (earlier, labels))
        shares = [f"{table[name]['accuracy']:6.0%}" for table in tables if name in table]
        yield f"{name:<{width}}  {label['n']:7}  {'  '.join(shares)}  {label['given']:5}"
    if rest := len(labels) - len(shown):
        yield f"{rest} more labels did no worse."
    if confusions := after["confusions"][:CONFUSIONS_SHOWN]:
        yield "Confused most: " + "; ".join(map(describe_confusion, confusions))


def describe_confusion(confusion: Record) -> str:
    given = confusion["given"] or "no label"
    return f"{confusion['gold']} got {given} ({confusion['count']})"


def describe_comparisons(summary: Record) -> Iterator[tuple[str, str]]:
    """Each reward and each further held-out set, before and after."""
    before, after = summary.get("before", {}), summary.get("after", {})
    for name, change in summary.get("reward_changes", {}).items():
        if change and (rewards_beside_metric(before) or rewards_beside_metric(after)):
            old, new = (describe_score(end["reward_means"][name]) for end in (before, after))
            yield "Reward", f"{name}: {old} to {new}, {describe_change(change, 'reward')}"
    for name, change in summary.get("set_changes", {}).items():
        if not change:
            yield "Set", f"{name}: too few problems were graded, or not in the same way, to compare"
            continue
        metric = change["measure"]
        old, new = (_figure(end["sets"][name]["score"], metric) for end in (before, after))
        yield "Set", f"{name}: {metric} {old} to {new}, {describe_change(change, metric)}"


def _figure(score: float, metric: str) -> str:
    return f"{score:.1%}" if metric == "accuracy" else f"{score:.3f}"


def describe_lenient(metrics: Record) -> Iterator[str]:
    """Near misses and form, where tags were asked for; and the best of several attempts."""
    is_accuracy = metrics["metric"] == "accuracy"
    labels = {"partial_accuracy": "within 10%"} if is_accuracy and metrics["numeric"] else {}
    if metrics.get("format_asked"):
        labels["format_accuracy"] = "well formed"
        yield _shares(metrics, labels)
    if is_accuracy and (best := metrics.get("any_attempt")):
        yield "in any attempt: " + _shares(best, {"accuracy": "right"} | labels)


def _shares(metrics: Record, labels: dict[str, str]) -> str:
    known = {label: metrics[key] for key, label in labels.items() if metrics[key] is not None}
    return ", ".join(f"{share:.1%} {label}" for label, share in known.items()) or "not judged"


def describe_score(value: float | None) -> str:
    return "not judged" if value is None else f"{value:.4g}"


def describe_rewards(sample: Record, metric: str | None = "accuracy") -> str:
    """Describe how a row of samples.jsonl was scored, without its texts."""
    is_checked = metric in (None, "accuracy")
    marks = sample.get("components", {})
    # Of a mix's rewards, those of the other tasks have nothing to say.
    values = {k: v for k, v in sample["rewards"].items() if v is not None or not marks} | marks
    listed = ", ".join(f"{name} {describe_score(value)}" for name, value in values.items())
    parts = [f"Reward {describe_score(sample['reward'])} ({listed})"]
    if sample["gold"] is not None and is_checked:
        parts.append(f"read {_describe_reading(sample)} for {sample['gold']!r}")
    parts.append(f"{sample['tokens']} tokens" + ", cut off" * (sample["finish_reason"] == "length"))
    return "; ".join([*parts, *filter(None, [sample.get("failure")])])


def _describe_reading(sample: Record) -> str:
    """The reply is shown beside this, so a long one is not quoted again."""
    if (read := sample["extracted"]) is None:
        return "no answer"
    is_whole = read == sample["completion"].strip()
    return "the whole reply" if is_whole and len(read) > LONGEST_QUOTE else repr(read)


def describe_best(summary: Record) -> str | None:
    """What best/ holds, unless that is the result itself."""
    if not (best := summary.get("best")) or (
        best["step"] == summary["steps"] and not best.get("is_orphan")
    ):
        return None
    if best["score"] is None:
        return f"best/ has step {best['step']}, chosen under rewards that have since changed."
    metric = summary["before"]["metric"]
    if not (change := best.get("change")):
        return (
            f"best/ has step {best['step']}. It was chosen for its score of "
            f"{_figure(best['score'], metric)}, so expect less on new problems."
        )
    return (
        f"best/ has step {best['step']}, chosen on {best['chosen_on']} held-out problems. On "
        f"{change['n']} others it scores {_figure(best['after']['score'], metric)}: "
        f"{describe_change(change, metric)} from before training."
    )


def describe_left_out(counts: Mapping[Any, int], what: str = "Problems") -> str:
    """Say which problems a figure does not count, if any. `counts` has them by reason."""
    parts = [f"{count} {_LEFT_OUT[reason]}" for reason, count in counts.items() if count]
    return f"{what} left out: {', '.join(parts)}." if parts else ""


def describe_smallest_gain(change: Record) -> str:
    n, gain = change["n"], change["smallest_gain"]
    if gain is None:
        could_show = change["interval"][1] <= 0  # A loss, or a reward that never moved.
        return "" if could_show else f"{n} problems are too few to have shown a gain."
    size = f"{100 * gain:.1f} points" if change["measure"] == "accuracy" else f"{gain:.3f}"
    return f"The smallest gain that these {n} problems could have shown is {size}."


def describe_change(change: Record, measure: str = "accuracy") -> str:
    mean, (low, high) = change["mean"], change["interval"]
    if measure == "accuracy":
        return f"{100 * mean:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    if low == high:  # With no change to give it a scale, an interval would claim a certainty.
        return f"{mean:+.3f} (it is the same on all {change['n']} problems)"
    return f"{mean:+.3f} (95% interval {low:+.3f} to {high:+.3f})"


def describe_changes(changes: Mapping[str, Sequence[Any]]) -> str:
    return "; ".join(f"{name} from {old} to {new}" for name, (old, new) in changes.items())


def describe_transcript(messages: Sequence[Message], ending: str | None) -> str:
    def lines(message: Message) -> Iterator[str]:
        text = " ".join(filter(None, [message.get("reasoning_content"), message["content"]]))
        if text or "tool_calls" not in message:
            repeated = " (repeated)" * (message.get("weight") == 0)
            yield f"{message.get('name', message['role'])}{repeated}: {text}"
        for call in (entry["function"] for entry in message.get("tool_calls", ())):
            if isinstance(arguments := call["arguments"], dict):  # An agent may send any text.
                arguments = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
            yield f"assistant calls {call['name']}({arguments})"

    described, last_branch = [], messages[-1].get("branch") if messages else None
    for branch, said in groupby(messages, lambda message: message.get("branch")):
        if last_branch:
            described.append(f"--- branch {(branch or 0) + 1} of {last_branch + 1} ---")
        described += chain.from_iterable(map(lines, said))
    return "\n".join([*described, f"(ending: {ending})"])


def describe_reply(sample: Record) -> str:
    """A row of samples.jsonl: its text or, for an episode, all its turns."""
    if "messages" in sample:
        turns = describe_transcript(sample["messages"], sample.get("ending"))
        described = with_numbered_images(turns, sample)
        if "error" not in sample:
            return described
        fault = sample["error"] and f"The agent ended with {sample['error']}"
        return f"{described}\n{fault or sample.get('failure') or 'result: ' + sample['completion']}"
    return str(sample["prefill"] + sample["completion"])
