"""What is going wrong in a run, in words and with a remedy. docs/diagnoses.md gives the rules."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from groupwise.algorithm.advantages import judged
from groupwise.algorithm.intervals import Z
from groupwise.runs.evaluation import (
    EvaluationRecord,
    compare_if_matched,
    compare_sets,
    since_warm_up,
)
from groupwise.runs.logs import Record, mean_of, rl_steps
from groupwise.runs.wording import describe_change

FEWEST_STEPS = 3
FEWEST_GROUPS = 12
"""With less to go on, chance alone would raise alarms."""
RECENT_STEPS = 10
TREND_STEPS = 5

MOSTLY_FLAT = 0.95
OFTEN_FLAT = 0.75
CEILING = 0.95
MOSTLY_CUT_OFF = 0.5
SOLVED = 0.8
HARDLY_EVER = 0.01
OFTEN = 0.25
HIGH_KL = 1.0
FEWEST_OF_A_LABEL = 3

_DECIDERS = ("accuracy", "exact_match", "json_match", "code_tests")
_TAG_CHECKS = ("format", "reasoning_format", "tag_count")
_SHOW_HOW = "put worked examples in the prompt, or give the model a supervised warm-up."
_NOT_YET = (
    "The model has not succeeded yet, and GRPO only strengthens what it samples: use easier "
    f"problems or a larger group_size, {_SHOW_HOW} To see what a right reply earns, use "
    "`groupwise score`."
)


@dataclass(frozen=True)
class Diagnosis:
    name: str
    finding: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.finding} {self.remedy}"


def diagnose(
    metrics: Sequence[Record], evaluations: Sequence[EvaluationRecord], warm_up: str | None = None
) -> list[Diagnosis]:
    """Return what the logs show so far. `warm_up` is a command, if the rows allow one."""
    diagnoses: list[Diagnosis] = []
    batches = [step for step in rl_steps(metrics) if not step.get("reused")]
    is_learned = _has_reached_its_best(evaluations)
    if len(batches) >= FEWEST_STEPS and batches[-1]["prompts"] >= FEWEST_GROUPS:
        recent = batches[-RECENT_STEPS:]
        if "teacher_kl" not in recent[-1]:  # A teacher has something to say of any group.
            rewards = [step["reward"] for step in batches]
            has_risen = _has_risen(rewards[:TREND_STEPS], rewards[TREND_STEPS:][-TREND_STEPS:])
            diagnoses += _flat(recent, has_gained=is_learned or has_risen)
            diagnoses += [*_constant_rewards(batches), *_never_right(batches)]
            diagnoses += _cannot_start(batches, warm_up)
        diagnoses += [*_cut_off(recent), *_episodes(batches)]
    if len(batches) >= 2 * TREND_STEPS:
        first, last = batches[:TREND_STEPS], batches[-TREND_STEPS:]
        diagnoses += () if is_learned else _collapse(first, last)
        diagnoses += _hollow_gain(batches, since_warm_up(evaluations))
    if evaluations[1:]:
        diagnoses += [*_never_given(evaluations), *_forgetting(evaluations[0], evaluations[-1])]
    diagnoses += _skipped(metrics[-FEWEST_STEPS:])
    diagnoses += _high_kl([step for step in metrics if step["kl"] is not None][-FEWEST_STEPS:])
    return diagnoses


def advise(summary: Record, metrics: Sequence[Record]) -> str | None:
    """Say what to try next, if the run ended with no clear change."""
    if (
        not (change := summary.get("change"))
        or not change["interval"][0] <= 0 <= change["interval"][1]
    ):
        return None
    recent, longer = rl_steps(metrics)[-RECENT_STEPS:], "--resume and more --steps"
    if change["measure"] == "accuracy" and summary["before"]["score"] >= CEILING:
        return "Next, give harder problems: the model got nearly all of these right at the start."
    if not recent:
        return "Next, warm up for longer (sft_epochs), or on more demonstrations."
    if (
        "teacher_kl" not in recent[-1]
        and (flat := mean_of(recent, "flat_groups") or 0) >= OFTEN_FLAT
    ):
        is_easy = (mean_of(recent, "accuracy") or 0) > SOLVED
        remedy = "give harder problems" if is_easy else "warm up (sft_epochs=1) or raise group_size"
        return f"Next, {remedy}: {flat:.0%} of recent groups were flat, and taught nothing."
    if change["mean"] > 0:
        return f"Next, train on with {longer}, or hold out more problems: the gain may be real."
    rewards = [step["reward"] for step in rl_steps(metrics)]
    early, late = judged(rewards[:TREND_STEPS]), judged(rewards[TREND_STEPS:][-TREND_STEPS:])
    if _has_risen(early, late):
        return "Next, give more varied problems: the reward rose only on those that it trained on."
    return f"Next, train on with {longer}. If the reward still does not rise, raise learning_rate."


def check_findings(metrics: Record, warm_up: str | None) -> list[Diagnosis]:
    """Return what one batch shows. A dry run has no more, and a false alarm costs it nothing."""
    steps = [metrics]
    if "teacher_kl" in metrics:
        return [*_cut_off(steps)]
    stuck = [*_flat(steps), *_constant_rewards(steps), *_cannot_start(steps, warm_up)]
    return [*stuck, *_cut_off(steps), *_episodes(steps)]


def _episodes(steps: Sequence[Record]) -> Iterator[Diagnosis]:
    if not (summaries := [step["episodes"] for step in steps if "episodes" in step]):
        return
    endings = [summary["endings"] for summary in summaries[-RECENT_STEPS:]]
    show = "Warm it up on demonstrations with tool turns (sft_data)"
    names = dict.fromkeys(name for summary in summaries for name in summary["calls"])
    if idle := [name for name in names if not any(s["calls"].get(name) for s in summaries)]:
        yield Diagnosis(
            "tools_never_called",
            f"The model has never called {', '.join(idle)}, so it cannot learn to.",
            f"{show}, say in the prompt when to call, or remove what it does not need.",
        )
    if (share := mean_of(endings, "malformed_call") or 0) > OFTEN:
        yield Diagnosis(
            "malformed_calls",
            f"{share:.0%} of episodes end at a call that cannot be parsed.",
            f"{show}, or lower temperature.",
        )
    if (share := mean_of(endings, "error") or 0) > OFTEN:
        yield Diagnosis(
            "agent_errors",
            f"In {share:.0%} of episodes the agent raises after a reply, and so scores lowest.",
            f"Read their errors in the report, and mend any that are the program's. {show}.",
        )
    if (share := mean_of(endings, "max_turns") or 0) > OFTEN:
        yield Diagnosis(
            "turn_limit",
            f"{share:.0%} of episodes are ended by max_turns, before the model has answered.",
            "Read their transcripts: raise max_turns, unless the model is going round in circles.",
        )


def _cannot_start(steps: Sequence[Record], command: str | None) -> Iterator[Diagnosis]:
    accuracy = mean_of(steps, "accuracy") if steps[-1]["metric"] == "accuracy" else None
    if command and accuracy is not None and accuracy < HARDLY_EVER:
        yield Diagnosis(
            "cannot_start",
            f"{accuracy:.1%} of completions are right, and GRPO only strengthens what it samples.",
            f"The rows show good replies, so warm the model up on them first: {command}",
        )


def _has_reached_its_best(evaluations: Sequence[EvaluationRecord]) -> bool:
    """Return whether a held-out reward has clearly risen, most of the way to any problem's best.

    A reward has no known ceiling, so that best stands in for one. Accuracy needs no stand-in.
    """
    if len(evaluations) < 2 or (metric := evaluations[-1].metric) == "accuracy":
        return False
    first, last = evaluations[0], evaluations[-1]
    change = compare_if_matched(first, last)
    if not change or change["interval"][0] <= 0 or last.score is None:
        return False
    best = max(judged(p.value(metric) for end in (first, last) for p in end.problems.values()))
    return change["mean"] > SOLVED * (change["mean"] + best - last.score)


def _flat(steps: Sequence[Record], *, has_gained: bool = False) -> Iterator[Diagnosis]:
    if (flat := mean_of(steps, "flat_groups") or 0) < MOSTLY_FLAT:
        return
    accuracy, answered = mean_of(steps, "accuracy"), mean_of(steps, "answered")
    if all(step.get("grader_failures") for step in steps):
        remedy = "A grader keeps failing: mend what its warnings name."
    elif steps[-1]["short_answers"] and accuracy is not None and accuracy < 1 - SOLVED:
        remedy = f"The model hardly ever gives a right answer: {_SHOW_HOW}"
    elif (mean_of(steps, "truncated") or 0) > MOSTLY_CUT_OFF:
        remedy = "Most completions are cut off before they answer: raise max_completion_length."
    elif (accuracy is None or not _follows_accuracy(steps[-1])) and _earned_nothing(steps):
        remedy = _NOT_YET
    elif not _follows_accuracy(steps[-1]) or accuracy is None:
        remedy = (
            f"The reward has risen to {mean_of(steps, 'reward') or 0:.3g}. If that is full marks, "
            "use harder problems, or stop here."
            if has_gained
            else "The rewards do not tell these completions apart: check that they fit the data."
        )
    elif answered is not None and answered < 0.5 and "accuracy" in steps[-1]["rewards"]:
        remedy = "No answer can be read in most completions: ask for it in a box or a tag."
    elif accuracy > SOLVED:
        remedy = "The model already gets these right: use harder problems, or stop here."
    elif accuracy < 1 - SOLVED:
        remedy = (
            "The model hardly ever gets one right: check the gold answers, then use easier "
            "problems, a larger group_size or a stronger model."
        )
    else:
        remedy = "A group's completions hardly differ: raise temperature."
    yield Diagnosis(
        "flat_groups",
        f"In {flat:.0%} of groups every completion has the same reward, so there is next to "
        "nothing to learn from.",
        remedy,
    )


def _earned_nothing(steps: Sequence[Record]) -> bool:
    return set(judged(step["reward"] for step in steps)) == {0}


def _follows_accuracy(step: Record) -> bool:
    return step["metric"] == "accuracy" or "accuracy" in step["rewards"]


def _never_right(steps: Sequence[Record]) -> Iterator[Diagnosis]:
    """Where groups are not flat, other rewards keep such a run looking alive."""
    is_flat = (mean_of(steps[-RECENT_STEPS:], "flat_groups") or 0) >= MOSTLY_FLAT
    if steps[-1]["metric"] == "accuracy" and mean_of(steps, "accuracy") == 0 and not is_flat:
        yield Diagnosis(
            "never_right",
            "No completion has been right, so the model is learning only from partial marks.",
            f"Check the grader on a right reply with `groupwise score`. Then {_SHOW_HOW}",
        )


def _never_given(evaluations: Sequence[EvaluationRecord]) -> Iterator[Diagnosis]:
    labels = evaluations[-1].totals.get("by_label", {})
    unused = [
        name
        for name, label in labels.items()
        if not label["given"] and label["n"] >= FEWEST_OF_A_LABEL
    ]
    if unused:
        yield Diagnosis(
            "labels_never_given",
            f"The model never gives {len(unused)} of the {len(labels)} labels: "
            f"{', '.join(unused[:5])}{' and more' * bool(unused[5:])}.",
            "Warm it up for longer, on demonstrations that have those labels."
            if any(record.totals.get("after_sft") for record in evaluations)
            else f"It cannot learn one that it never samples: list them all, {_SHOW_HOW}",
        )


def _forgetting(before: EvaluationRecord, after: EvaluationRecord) -> Iterator[Diagnosis]:
    for name, change in compare_sets(before, after).items():
        if change and change["interval"][1] < 0:
            yield Diagnosis(
                f"forgetting:{name}",
                f"The model got worse on the held-out set {name}: its {change['measure']} moved by "
                f"{describe_change(change, change['measure'])}.",
                "Add such problems to the training data, raise beta, or stop sooner.",
            )


def _constant_rewards(steps: Sequence[Record]) -> Iterator[Diagnosis]:
    for name in steps[0]["varied"]:
        varied = judged(step["varied"].get(name) for step in steps)
        # In a mix, a task has its turn only now and then.
        if any(varied) or ("tasks" in steps[0] and len(varied) < min(len(steps), FEWEST_STEPS)):
            continue
        means = set(judged(step["rewards"].get(name) for step in steps))
        if name in _TAG_CHECKS and means == {0}:
            remedy = (
                "No completion has the tags that it looks for: ask for them in system_prompt, set "
                "reasoning_tag and answer_tag, or remove it."
            )
        elif means == {0} and steps[0]["reward_weights"][name] >= 0:
            remedy = _NOT_YET
        elif means == {1}:
            remedy = "If that is full marks, the model already earns it: use harder problems."
        elif name in _DECIDERS:
            if means and len(steps[0]["varied"]) == 1 and mean_of(steps, "flat_groups") == 1:
                continue  # The diagnosis of flat groups says the same, and knows the cause.
            remedy = "Check the gold answers, and that the problems are not too hard or too easy."
        else:
            remedy = (
                "Try it on a right reply with `groupwise score`. If that earns more, the model has "
                f"not succeeded yet: {_SHOW_HOW}"
            )
        yield Diagnosis(
            f"constant_reward:{name}",
            f"The reward {name} {_describe_means(name, means)}, so it has taught nothing.",
            remedy,
        )


def _describe_means(name: str, means: set[float]) -> str:
    """A step's mean gives each completion's reward only at an end of that reward's range."""
    if not means:
        return "judged nothing"
    if name in (*_DECIDERS, *_TAG_CHECKS) and means in ({0}, {1}):
        return f"was always {min(means):g}"
    return "never varied within a group" + f" (its mean was {min(means):g})" * (len(means) == 1)


def _cut_off(steps: Sequence[Record]) -> Iterator[Diagnosis]:
    if (share := mean_of(steps, "truncated") or 0) > MOSTLY_CUT_OFF:
        yield Diagnosis(
            "cut_off",
            f"{share:.0%} of completions are cut off, so the rewards see unfinished work, and may "
            "favour whatever is brief.",
            f"The answers take only a few words, so the model has not grasped the form: {_SHOW_HOW}"
            if steps[-1]["short_answers"]
            else "Raise max_completion_length, or ask for a shorter form of answer.",
        )


def _collapse(first: Sequence[Record], last: Sequence[Record]) -> Iterator[Diagnosis]:
    """A model that has learned its task gets brief and sure too, which is no fault."""

    def trend(key: str) -> tuple[float, float]:
        return mean_of(first, key) or 0.0, mean_of(last, key) or 0.0

    metric = last[-1]["metric"]
    if metric != "accuracy" and _has_risen(
        *([_value(s, metric) for s in p] for p in (first, last))
    ):
        return  # A reward has no known ceiling, so only its rise can tell.
    right_before, right = trend("accuracy") if metric == "accuracy" else (0.0, 0.0)
    before, now = trend("completion_length")
    needs_working = not last[-1]["short_answers"]
    if needs_working and now < before / 2 and right < min(SOLVED, right_before + 0.1):
        yield Diagnosis(
            "length_collapse",
            f"Completions have shrunk from {before:.0f} tokens to {now:.0f}"
            + f", with no clear gain in {metric}" * (_value(last[-1], metric) is not None)
            + ": the model may be learning to skip the work.",
            "Remove any reward for finishing or brevity, overlong_buffer included, and raise "
            "max_completion_length.",
        )
    before, now = max(step["entropy"] or 0.0 for step in first), trend("entropy")[1]
    if now < before / 10 and right < SOLVED:
        yield Diagnosis(
            "entropy_collapse",
            f"Entropy has fallen from {before:.2f} to {now:.2f}, so the model has all but stopped "
            "exploring.",
            "Lower learning_rate, or add an entropy_bonus such as 0.01.",
        )


def _value(step: Record, metric: str) -> float | None:
    value: float | None = (step if metric in ("accuracy", "reward") else step["rewards"]).get(
        metric
    )
    return value


def _has_risen(earlier: Sequence[float | None], later: Sequence[float | None]) -> bool:
    """By more than the noise from step to step."""
    before, now = judged(earlier), judged(later)
    if min(len(before), len(now)) < TREND_STEPS:
        return False
    noise = (statistics.variance(before) / len(before) + statistics.variance(now) / len(now)) ** 0.5
    return bool(statistics.fmean(now) - statistics.fmean(before) > Z * noise)


def _hollow_gain(
    batches: Sequence[Record], evaluations: Sequence[EvaluationRecord]
) -> Iterator[Diagnosis]:
    change = compare_if_matched(evaluations[0], evaluations[-1]) if evaluations[1:] else None
    if not change or change["interval"][0] > 0:
        return
    # A model near the ceiling has no room to gain, and a large gain is not doubted for its noise.
    metric = evaluations[-1].metric
    if metric == "accuracy" and (
        change["mean"] > 0.05 or evaluations[-1].totals["accuracy"] > SOLVED
    ):
        return
    evaluated = [step for step in batches if step["step"] <= evaluations[-1].step]
    if len(evaluated) < 2 * TREND_STEPS:
        return
    span = max(TREND_STEPS, len(evaluated) // 4)
    first, last = evaluated[:span], evaluated[-span:]
    before, now = (judged(step["reward"] for step in steps) for steps in (first, last))
    if not _has_risen(before, now):
        return
    if (
        metric != "accuracy"
        and change["mean"] > (statistics.fmean(now) - statistics.fmean(before)) / 2
    ):
        return

    def rise(name: str) -> float:
        old, new = (mean_of([step["rewards"] for step in steps], name) for steps in (first, last))
        return ((new or 0.0) - (old or 0.0)) * float(last[-1]["reward_weights"][name])

    name = max(last[-1]["rewards"], key=rise)
    is_the_goal = metric in (name, "reward") or name in _DECIDERS or len(last[-1]["rewards"]) == 1
    gain = (
        f"{100 * change['mean']:+.1f} points" if metric == "accuracy" else f"{change['mean']:+.3f}"
    )
    yield Diagnosis(
        "hollow_gain",
        f"Reward rose from {statistics.fmean(before):.2f} to {statistics.fmean(now):.2f}, but "
        f"held-out {metric} shows no clear gain ({gain}).",
        "The model may be memorising its problems, or only growing surer of what it already "
        "answers greedily: use more problems, or train for longer."
        if is_the_goal
        else f"The reward {name} moved most, and can be earned without a gain in {metric}: lower "
        "its weight or remove it.",
    )


def _skipped(steps: Sequence[Record]) -> Iterator[Diagnosis]:
    if len(steps) == FEWEST_STEPS and all(step["skipped"] for step in steps):
        yield Diagnosis(
            "not_finite",
            f"The last {FEWEST_STEPS} steps were skipped, since their gradients were not finite.",
            "Start again with a lower learning_rate, or with dtype=float32.",
        )


def _high_kl(steps: Sequence[Record]) -> Iterator[Diagnosis]:
    if len(steps) == FEWEST_STEPS and all(step["kl"] > HIGH_KL for step in steps):
        yield Diagnosis(
            "kl_runaway",
            f"The KL to the reference is {steps[-1]['kl']:.3g} a token: the model now writes what "
            "the reference hardly would.",
            "Read the latest samples. If they have decayed, lower learning_rate or raise beta.",
        )
