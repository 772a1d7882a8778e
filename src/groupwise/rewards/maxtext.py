"""The four rewards of MaxText's RL trainer."""

from fractions import Fraction

from groupwise.rewards.answers.equivalence import near_number, same_number
from groupwise.rewards.answers.extraction import first_number
from groupwise.rewards.builtin import Attempt, Rule, accuracy, exact_format

_NEAR_MISSES = {Fraction(1, 10): 0.5, Fraction(1, 5): 0.25}


def whole_format(attempt: Attempt) -> float:
    return 3.0 * exact_format(attempt)


def each_tag(attempt: Attempt) -> float:
    return sum(0.5 if attempt.reply.count(tag) == 1 else -0.5 for tag in attempt.tags)


def closeness(attempt: Attempt) -> float | None:
    """3 for the right answer in the answer block, a little for a near miss, and otherwise -1."""
    if (right := accuracy(attempt)) is None:
        return None
    if attempt.answer_block is None:
        return -1.0
    given, gold = attempt.answer, attempt.group.problem.answer
    near = (score for share, score in _NEAR_MISSES.items() if near_number(given, gold, share))
    return 3.0 if right else next(near, -1.0)


def opening_number(attempt: Attempt) -> float | None:
    """1.5 if the first number in the answer block is the right one."""
    if (gold := attempt.group.problem.answer) is None:
        return None
    return 1.5 * same_number(first_number(attempt.answer_block or "") or "", gold)


REWARDS: dict[str, Rule] = {
    "maxtext_format": whole_format,
    "maxtext_tags": each_tag,
    "maxtext_answer": closeness,
    "maxtext_number": opening_number,
}
