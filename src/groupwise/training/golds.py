"""What a job's right replies are like: how long they are, and whether a warm-up can learn them."""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from groupwise.config import Config
from groupwise.data.answers import answer_field, worked_solution
from groupwise.data.demonstrations import reference_turns
from groupwise.data.order import fixed_subset
from groupwise.rewards.answers.text import is_text
from groupwise.rewards.builtin import json_gold
from groupwise.rewards.golds import Labels, is_whole_reply
from groupwise.rewards.protocol import Context
from groupwise.training import preflight
from groupwise.training.parts import Parts
from groupwise.training.trial import Trial
from groupwise.types import Completion, Problem

MEASURED = 128
"""How many replies are tokenised: so many at random, and so many of the longest."""


@dataclass(frozen=True)
class GoldLengths:
    """The tokens in the replies that the rows show, each with its stop token."""

    mean: float
    longest: int


def gold_lengths(parts: Parts, problems: Sequence[Problem]) -> GoldLengths | None:
    """Return None if the rows show no reply."""

    def lengths(texts: Sequence[str]) -> list[int]:
        return [len(_ids(parts, text)) + 1 for text in texts]

    shown = (_shown(parts, problem) for problem in islice(problems, preflight.CHECKED_GOLDS))
    if not (texts := list(filter(None, shown))):
        return None
    longest = max(lengths(heapq.nlargest(MEASURED, texts, len)))
    return GoldLengths(statistics.fmean(lengths(fixed_subset(texts, MEASURED))), longest)


def share_matching_golds(
    parts: Parts, problems: Sequence[Problem], trial: Trial, config: Config
) -> float | None:
    """Return the share of the trial's replies that score as well as their row's gold does.

    It returns None if the golds cannot serve as demonstrations: a row has none, they would teach
    the model to skip its working, or they are not themselves graded as right.
    """
    if not all(_is_demonstration(parts, group.problem, config) for group in trial.groups):
        return None
    if config.has_episodes or _would_skip_working(parts, problems, trial, config):
        return None
    groups = []
    for group in trial.groups:
        text = _shown(parts, group.problem) or ""
        gold = replace(Completion.from_text(text), ids=_ids(parts, text))
        groups.append(replace(group, completions=(gold, *group.completions), prefill=""))
    by_accuracy = parts.grader.metric.name == "accuracy"
    marks = [
        [(score.correct if by_accuracy else score.reward) or 0.0 for score in scores]
        for scores in parts.score(groups, Context(0, config.steps, 0.0))
    ]
    if by_accuracy and any(gold < 1 for gold, *_ in marks):
        return None
    return statistics.fmean(mark >= gold for gold, *sampled in marks for mark in sampled)


def _would_skip_working(
    parts: Parts, problems: Sequence[Problem], trial: Trial, config: Config
) -> bool:
    """Return whether the golds lack a working that the job needs, or that the model would write."""
    rows = fixed_subset(problems, MEASURED)
    if 2 * sum(bool(reference_turns(row) or worked_solution(row)) for row in rows) > len(rows):
        return False
    (prompt,) = parts.collector.prompts([trial.groups[0].problem])
    if trial.thinks(config.reasoning_tag) or preflight.asks_for_reasoning(prompt, config):
        return True
    golds = [row.answer or "" for row in rows if not isinstance(json_gold(row), dict | list)]
    return 2 * sum(not is_text(gold) for gold in golds) > len(rows) and not Labels(golds)


def _is_demonstration(parts: Parts, problem: Problem, config: Config) -> bool:
    """Only the user can say whether a reply beside a gold is good, or whether prose is a target."""
    if reference_turns(problem) and answer_field(problem.columns) is not None:
        return False
    if is_whole_reply(problem.answer or "") and not config.differing("rewards"):
        return False
    return bool(_shown(parts, problem))


def _shown(parts: Parts, problem: Problem) -> str | None:
    turns = parts.grader.demonstrate(problem)
    return turns[-1]["content"] if turns else None


def _ids(parts: Parts, text: str) -> tuple[int, ...]:
    encoded = parts.renderer.tokenizer(text, add_special_tokens=False, verbose=False)
    return tuple(encoded["input_ids"])
