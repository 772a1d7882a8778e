"""`groupwise samples`."""

import json
import math
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from groupwise.cli import SUMMARIES
from groupwise.cli.parser import Parser, flag
from groupwise.errors import UsageError, printable, suggestion
from groupwise.runs.folder import RunFolder
from groupwise.runs.logs import Record, image_lines, mean_of, prompt_text
from groupwise.runs.samples import (
    Evaluated,
    Pair,
    Samples,
    pair_replies,
    sampled_steps,
    training_groups,
    why_incomparable,
)
from groupwise.runs.wording import describe_reply, describe_rewards

SHOWN_ON_A_TERMINAL = 20


def samples(argv: Sequence[str]) -> None:
    flags, run = _read_flags(argv)
    groups = _held_out(run, flags) if flags.held_out else _training(run, flags)
    # An entry is printed under one heading: a whole group, or a single sample.
    entries = _matching(groups, flags)
    if flags.sort or flags.reverse:
        entries = iter(_sorted(entries, flags.sort or "step", flags.reverse))
    limit = flags.limit
    if limit is None and sys.stdout.isatty() and not flags.json:
        limit = SHOWN_ON_A_TERMINAL

    shown = 0
    for entry in islice(entries, limit or None):
        print("\n".join(map(json.dumps, entry)) if flags.json else _describe(entry))
        shown += 1
    sys.stdout.flush()
    if not shown:
        print("Nothing matches.", file=sys.stderr)
    elif flags.limit is None and (more := sum(1 for _ in entries)):
        print(f"These are {shown} of {shown + more:,}. --limit 0 shows all.", file=sys.stderr)


def _read_flags(argv: Sequence[str]) -> tuple[Namespace, RunFolder]:
    parser = Parser("samples", "RUN [options]", SUMMARIES["samples"])
    add = parser.add_argument

    def switch(name: str, text: str) -> None:
        add(name, action="store_true", help=text)

    add("--step", metavar="N", help="A step, a range such as 10-20, or last.")
    add("--group", metavar="N", type=int, help="A group's number in its step, from 0.")
    add("--min-reward", metavar="X", type=float, help="Only this total reward or more.")
    add("--max-reward", metavar="X", type=float, help="Only this total reward or less.")
    switch("--right", "Only right answers.")
    switch("--wrong", "Only wrong answers.")
    switch("--cut-off", "Only replies that reached the length limit.")
    add("--text", help="Only samples whose prompt or reply has this text, in upper or lower case.")
    switch(
        "--groups", "Show the whole group of any sample that matches. Groups sort by their mean."
    )
    add("--sort", choices=("step", "reward", "advantage", "tokens"), help="Lowest first.")
    switch("--reverse", "Highest first.")
    add(
        "--limit",
        metavar="N",
        type=int,
        help=f"Show at most this many, or all for 0. Default: {SHOWN_ON_A_TERMINAL} as text on a "
        "terminal, and otherwise all.",
    )
    switch(
        "--held-out",
        "Show held-out problems, with the replies from before training and from the latest "
        "evaluation, or that at --step. Filters go by the later reply. The next four imply it.",
    )
    switch("--gained", "Only the held-out problems that score higher than before.")
    switch("--lost", "Only the held-out problems that score lower than before.")
    add(
        "--against", metavar="RUN", help="Take the earlier replies from that run's last evaluation."
    )
    add("--set", metavar="NAME", help="One of the run's eval_sets.")
    switch("--json", "Print a line of JSON for each sample.")

    flags, _, words = parser.read(argv)
    if not words:
        parser.error("samples needs the folder of a run")
    parser.refuse_extra(words[1:])
    flags.held_out |= any((flags.gained, flags.lost, flags.against, flags.set))
    for first, second in (("right", "wrong"), ("gained", "lost")):
        if getattr(flags, first) and getattr(flags, second):
            parser.error(f"give {flag(first)} or {flag(second)}, not both")
    if flags.held_out and flags.sort == "advantage":
        parser.error("held-out replies have no advantage to sort by")
    if (flags.limit or 0) < 0:
        parser.error("--limit cannot be negative")
    return flags, RunFolder(Path(words[0]).expanduser())


def _steps(text: str, last: int) -> range:
    if text == "last":
        return range(last, last + 1)
    if not (ends := re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", text)):
        raise UsageError(f"--step cannot be {text!r}. Give a step, a range such as 10-20, or last.")
    low, high = sorted((int(ends[1]), int(ends[2] or ends[1])))
    return range(low, high + 1)


def _training(run: RunFolder, flags: Namespace) -> Iterator[Samples]:
    if not (sampled := sampled_steps(run.metrics)):
        raise UsageError(
            f"The run in {run.path} has sampled no groups so far. --held-out shows its evaluations."
        )
    _require_log(run, "samples.jsonl")
    steps = _steps(flags.step, sampled[-1]) if flags.step else range(sampled[-1] + 1)
    if not (wanted := [step for step in sampled if step in steps]):
        raise UsageError(
            f"The run sampled nothing at step {flags.step}. Its samples are from steps "
            f"{sampled[0]} to {sampled[-1]}, and a step that reuses a batch has none."
        )
    return (group for group in training_groups(run, wanted[-1]) if group[0]["step"] in steps)


def _held_out(run: RunFolder, flags: Namespace) -> Iterator[Samples]:
    first, after = _evaluations(run, flags.step, flags.set)
    before = first if first.step != after.step else None
    if flags.against:
        _, before = _evaluations(RunFolder(Path(flags.against).expanduser()), None, flags.set)
    pairs = pair_replies(before, after)
    if flags.gained or flags.lost:
        if not before:
            raise UsageError(
                f"Nothing is gained or lost at step {after.step}, which is the first evaluation. "
                "--held-out shows its replies."
            )
        if reason := why_incomparable(before, after):
            raise UsageError(f"Gains and losses are not known: {reason}. --held-out shows replies.")
        pairs = [pair for pair in pairs if (pair.change or 0) * (1 if flags.gained else -1) > 0]
    return map(_rows, pairs)


def _evaluations(run: RunFolder, step: str | None, name: str | None) -> list[Evaluated]:
    """Return a run's first evaluation, and its latest or the one at `step`."""
    if not (records := run.evaluation_records):
        raise UsageError(f"The run in {run.path} has not been evaluated on held-out problems.")
    _require_log(run, "eval_samples.jsonl")
    if name and name not in (sets := records[-1].sets):
        hint = suggestion(name, sets) or f" Its further sets are: {', '.join(sets) or 'none'}."
        raise UsageError(f"The run in {run.path} has no further held-out set {name!r}.{hint}")
    steps = _steps(step or "last", records[-1].step)
    if len(chosen := [record for record in records if record.step in steps]) != 1:
        evaluated = ", ".join(str(record.step) for record in records)
        raise UsageError(f"For held-out replies, --step takes one evaluation's step: {evaluated}.")
    return Evaluated.read(run, [records[0], *chosen], name)


def _require_log(run: RunFolder, name: str) -> None:
    if not (run.path / name).is_file():
        raise UsageError(f"{run.path / name} is missing. If the run was copied, copy that too.")


def _rows(pair: Pair) -> Samples:
    """Return a problem's later attempts, each with the earlier attempt of the same number."""
    earlier = iter(pair.before)
    of_problem = {"problem_id": pair.problem_id, "change": pair.change, "left_out": pair.left_out}
    return [{**sample, **of_problem, "before": next(earlier, None)} for sample in pair.after]


def _matching(groups: Iterable[Samples], flags: Namespace) -> Iterator[Samples]:
    tests = list(_tests(flags))
    unjudged = 0
    for group in groups:
        unjudged += sum(sample["correct"] is None for sample in group)
        matches = [sample for sample in group if all(test(sample) for test in tests)]
        if matches and flags.groups:
            yield sorted(group, key=lambda sample: -_or_lowest(sample["reward"]))
        else:
            yield from ([sample] for sample in matches)
    if unjudged and (flags.right or flags.wrong):
        print(
            f"{unjudged:,} samples are recorded as neither right nor wrong. --min-reward and "
            "--max-reward go by their reward.",
            file=sys.stderr,
        )


def _tests(flags: Namespace) -> Iterator[Callable[[Record], bool]]:
    """Yield a test of a sample for each filter that was given."""
    if flags.group is not None:
        yield lambda sample: sample["group"] == flags.group
    if flags.min_reward is not None:
        yield lambda sample: sample["reward"] is not None and sample["reward"] >= flags.min_reward
    if flags.max_reward is not None:
        yield lambda sample: sample["reward"] is not None and sample["reward"] <= flags.max_reward
    if flags.right or flags.wrong:
        yield lambda sample: sample["correct"] == flags.right
    if flags.cut_off:
        yield lambda sample: sample["finish_reason"] == "length"
    if flags.text:
        text = flags.text.casefold()
        yield lambda sample: text in f"{prompt_text(sample)}\n{describe_reply(sample)}".casefold()


def _or_lowest(value: float | None) -> float:
    return -math.inf if value is None else value


def _sorted(entries: Iterable[Samples], field: str, reverse: bool) -> list[Samples]:
    """Sort by the mean of a field. Entries that have no value for it come last either way."""

    def key(entry: Samples) -> float:
        value = mean_of(entry, field)
        return math.inf if value is None else -value if reverse else value

    return sorted(entries, key=key)


def _describe(entry: Samples) -> str:
    first = entry[0]
    kind = "held-out problem" if "problem_id" in first else "group"
    heading = f"Step {first['step']}, {kind} {first['group']}"
    if entry[1:] and (reward := mean_of(entry, "reward")) is not None:
        heading += f", mean reward {reward:.4g}"
    if change := first.get("change"):
        heading += ": gained" if change > 0 else ": lost"
    if first.get("left_out"):
        heading += ", which the verdict leaves out"
    blocks = [(heading, prompt_text(first) + image_lines(first, of_row=True))]
    blocks += [_reply(s["before"], "Before: ") for s in entry if s.get("before")]
    blocks += [_reply(sample, "After: " if sample.get("before") else "") for sample in entry]
    # Each line of a text has a bar, so that none can pass for a heading.
    lines = (
        "\n  | ".join([title.replace("\n", " "), *text.split("\n")]) + "\n"
        for title, text in blocks
    )
    return printable("".join(lines))


def _reply(sample: Record, label: str) -> tuple[str, str]:
    title = label + {1: "Right. ", 0: "Wrong. "}.get(sample["correct"], "")
    title += describe_rewards(sample, "reward" if sample["correct"] is None else "accuracy")
    if (advantage := sample.get("advantage")) is not None:
        title += f"; advantage {advantage:+.2f}"
    return f"  {title}", describe_reply(sample) + image_lines(sample, of_row=False)
