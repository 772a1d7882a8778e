"""What a task's gold answers are like: numbers, labels, or texts that nothing can match."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Sequence

from groupwise.config import AnswerSpec
from groupwise.errors import UsageError
from groupwise.rewards.answers.equivalence import plain_number
from groupwise.rewards.answers.structured import NOT_JSON, parse_gold
from groupwise.rewards.answers.text import is_text, plain_text
from groupwise.rewards.builtin import Attempt, Rule, accuracy, json_gold
from groupwise.rollout.response_formats import fault_finder
from groupwise.types import Completion, Group, Problem, ResponseFormat

log = logging.getLogger(__name__)

MOST_LABELS = 100
MOST_NUMERIC_LABELS = 10
ROWS_PER_LABEL = 1.5
LABEL_WORDS = 5
PROSE_WORDS = 30


def are_numbers(golds: Sequence[str]) -> bool:
    return 2 * sum(not is_text(gold) and plain_number(gold) is not None for gold in golds) > len(
        golds
    )


def are_results(problems: Sequence[Problem]) -> bool:
    """Return whether most golds are numbers or formulas to work out, and not labels or JSON."""
    golds = [row.answer or "" for row in problems if not isinstance(json_gold(row), dict | list)]
    return 2 * sum(not is_text(gold) for gold in golds) > len(problems) and not Labels(golds)


def are_short(golds: Sequence[str]) -> bool:
    """Return whether every gold is a word or a few, which need no working."""
    return bool(golds) and all(
        len(gold.split()) <= LABEL_WORDS and (is_text(gold) or gold.isalpha())
        for gold in set(golds)
    )


class Labels:
    """The classes of a classification task. It is false if the golds are too many to be classes."""

    def __init__(self, golds: Sequence[str]) -> None:
        known = {plain_text(gold): gold for gold in sorted(golds, reverse=True)}
        is_numeric = all(re.fullmatch(r"-?\d\d?", gold) for gold in known)
        most = MOST_NUMERIC_LABELS if is_numeric else MOST_LABELS * are_short(golds)
        self._known = known if 2 <= len(known) <= min(most, len(golds) / ROWS_PER_LABEL) else {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def of(self, answer: str | None) -> str | None:
        return self._known.get(plain_text(answer or ""))


def is_whole_reply(gold: str) -> bool:
    """Return whether a gold is prose, which only a copy can match."""
    return len(gold.split()) > PROSE_WORDS and parse_gold(gold) is NOT_JSON


def unmatchable_golds(
    problems: Iterable[Problem], rules: Collection[Rule], options: AnswerSpec
) -> list[str]:
    """Return the golds that no rule accepts as a reply: bare, in a box or in the answer tag."""
    tag = options.answer_tag

    def can_match(gold: str, problem: Problem) -> bool:
        replies = map(Completion.from_text, (gold, f"\\boxed{{{gold}}}", f"<{tag}>{gold}</{tag}>"))
        attempts = (Attempt(Group(problem, (), (reply,)), reply, options) for reply in replies)
        return any(rule(attempt) != 0 for attempt in attempts for rule in rules)

    distinct = {problem.answer: problem for problem in problems if problem.answer is not None}
    return [
        gold
        for gold, problem in distinct.items()
        if rules and not any(can_match(one, problem) for one in problem.accepted or [gold])
    ]


def as_listed(gold: str, replies: Sequence[str]) -> str:
    """Return a gold as the allowed replies spell it, such as True as true, if one of them does."""
    if gold in replies:
        return gold
    text, number = plain_text(gold), plain_number(gold)
    return next(
        (
            reply
            for reply in replies
            if plain_text(reply) == text or (number is not None and plain_number(reply) == number)
        ),
        gold,
    )


def refuse_disallowed_golds(
    problems: Iterable[Problem],
    rules: Collection[Rule],
    response_format: ResponseFormat,
    options: AnswerSpec,
) -> None:
    """Refuse a row whose gold answer is beyond all the replies that the format allows."""
    fault_in = fault_finder(response_format)

    def is_paid(text: str, problem: Problem) -> bool:
        reply = Completion.from_text(text)
        return any(rule(Attempt(Group(problem, (), (reply,)), reply, options)) for rule in rules)

    def fault_of(gold: str, problem: Problem) -> str | None:
        if isinstance(response_format, list):
            fault = fault_in(gold)
            return fault and (None if any(is_paid(r, problem) for r in response_format) else fault)
        if isinstance(value := json_gold(problem), dict | list):
            gold = json.dumps(value, default=str)
        elif accuracy in rules:  # It finds a plain answer within a reply, as in one of its fields.
            return None
        faults = [fault_in(one) for one in (gold, *problem.accepted)]
        return faults[0] if all(faults) else None

    firsts: dict[object, Problem] = {}
    for problem in problems:
        firsts.setdefault((problem.answer, problem.accepted), problem)
    for problem in firsts.values():
        if problem.answer is not None and (fault := fault_of(problem.answer, problem)):
            raise UsageError(
                f"{problem.where}: response_format does not allow the gold answer "
                f"{problem.answer!r:.80}: {fault}. Mend the row or the format. For data of another "
                "task, give response_format=null."
            )
    if isinstance(response_format, list) and accuracy in rules:
        _refuse_lookalikes({problem.answer for problem in firsts.values()}, response_format)


def _refuse_lookalikes(golds: Collection[str | None], replies: Sequence[str]) -> None:
    """Refuse two labels that `accuracy` would pay for each other."""
    spellings: dict[str, str] = {}
    for label in (reply for reply in replies if reply in golds):
        if (text := plain_text(label)) and (other := spellings.setdefault(text, label)) != label:
            raise UsageError(
                f"The gold answers {other!r:.80} and {label!r:.80} are two of response_format's "
                "replies, but accuracy takes each for the other. Spell them alike, or use "
                "exact_match in its place."
            )


def warn_of_whole_replies(problems: Sequence[Problem]) -> None:
    """Only the user knows whether the job is to give a text back word for word."""
    golds = [problem.answer for problem in problems if problem.answer is not None]
    if prose := list(filter(is_whole_reply, golds)):
        log.warning(
            "%d of %d gold answers, such as %.60r, are whole replies, which only a copy can match. "
            "Give the final answer alone, or use the judge reward.",
            len(prose),
            len(golds),
            prose[0],
        )
