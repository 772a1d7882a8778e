"""What a job's right replies are like: how long they are, and whether a warm-up can learn them."""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice

from groupwise.config import Config
from groupwise.data.answers import answer_field, worked_solution
from groupwise.data.demonstrations import reference_turns
from groupwise.data.order import fixed_subset
from groupwise.rewards.golds import are_results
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


def gold_lengths(parts: Parts, *sources: Sequence[Problem]) -> GoldLengths | None:
    """Return None if no row shows a reply."""

    def lengths(texts: Sequence[str]) -> list[int]:
        return [len(_ids(parts, text)) + 1 for text in texts]

    shown = (
        _shown(parts, row) for rows in sources for row in islice(rows, preflight.CHECKED_GOLDS)
    )
    if not (texts := list(filter(None, shown))):
        return None
    longest = max(lengths(heapq.nlargest(MEASURED, texts, len)))
    return GoldLengths(statistics.fmean(lengths(fixed_subset(texts, MEASURED))), longest)


def share_matching_golds(
    parts: Parts, problems: Sequence[Problem], trial: Trial, config: Config
) -> float | None:
    """Return the share of the trial's replies that score as well as their row's gold does.

    It returns None if the trial cannot tell, or if the golds cannot serve as demonstrations: a row
    has none, they would teach the model to skip its working, or they are not graded as right.
    """
    rows = fixed_subset(problems, MEASURED)
    if config.has_episodes or not all(_shown(parts, group.problem) for group in trial.groups):
        return None
    if any(map(_has_reply_beside_gold, islice(problems, preflight.CHECKED_GOLDS))):
        return None
    has_working = 2 * sum(bool(reference_turns(r) or worked_solution(r)) for r in rows) > len(rows)
    if trial.thinks(config.reasoning_tag) or not (has_working or _need_none(parts, rows, config)):
        return None
    # Where a job needs working, a reply that was cut off may have been on its way to the answer.
    is_judged = [not (has_working and reply.truncated) for reply in trial.completions]
    if 2 * sum(is_judged) < len(is_judged):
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
    matches = (mark >= gold for gold, *sampled in marks for mark in sampled)
    return statistics.fmean(compress(matches, is_judged))


def _need_none(parts: Parts, rows: Sequence[Problem], config: Config) -> bool:
    """Return whether the job needs no working: it asks for none, and its golds are not results."""
    # One row's own text may say "think" or "explain" by chance.
    asking = sum(preflight.asks_for_reasoning(p, config) for p in parts.collector.prompts(rows))
    if 2 * asking > len(rows) or parts.grader.asks_for_format(rows):
        return False
    return not are_results(rows)


def _has_reply_beside_gold(problem: Problem) -> bool:
    """Such a reply may be some model's attempt. Only the user can say that it is good."""
    return answer_field(problem.columns) is not None and bool(reference_turns(problem))


def _shown(parts: Parts, problem: Problem) -> str | None:
    turns = parts.grader.demonstrate(problem)
    return parts.renderer.with_thought_in_text(turns[-1])["content"] if turns else None


def _ids(parts: Parts, text: str) -> tuple[int, ...]:
    encoded = parts.renderer.tokenizer(text, add_special_tokens=False, verbose=False)
    return tuple(encoded["input_ids"])
