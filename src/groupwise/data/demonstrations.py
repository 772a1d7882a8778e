"""What a row shows of a good reply: a reference, a right attempt, a solution, or its answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from groupwise.data.layouts import read_exchange
from groupwise.data.messages import as_weight, to_messages, weight_of
from groupwise.data.store import Store
from groupwise.types import Message, Problem

OBSERVED_PROMPT = "observed_prompt"
"""In an evaluation of episodes: the prompt with what the environment added to it."""
OWN_PROMPT = "own_prompt"
"""In such an evaluation's rows, when they are demonstrations: the question without that."""
BRANCH_TOOLS = "branch_tools"
"""In an evaluation of an agent: the tools that each of an episode's branches offered."""
_ATTEMPT_COLUMNS = ("completion", "correct", "finish_reason", "is_correct", "model_solution")


def is_attempt(problem: Problem) -> bool:
    """Return whether the row is an evaluation's attempt, which is learned only if it was right."""
    return {"completion", "correct", "finish_reason"} <= problem.columns.keys()


def is_conversation(problem: Problem) -> bool:
    """Return whether the row is a whole conversation, whose earlier replies are learned too."""
    if is_attempt(problem):
        return False
    exchange = read_exchange(problem.columns)
    return exchange.is_whole and not exchange.is_bad


def reference_turns(problem: Problem) -> list[Message] | None:
    """Return the turns that follow the prompt, if the row has any to be learned word for word."""
    columns = problem.columns
    if is_attempt(problem):
        if not _is_right(problem):
            return None
        if "turns" in columns:
            return to_messages(columns["messages"])
        return reply(f"{columns.get('prefill') or ''}{columns['completion']}")
    exchange = read_exchange(columns)
    if exchange.is_bad or not exchange.reply:
        return None
    candidates = exchange.reply + (problem.messages if exchange.is_whole else [])
    return exchange.reply if any(map(weight_of, candidates)) else None


def _is_right(attempt: Problem) -> bool:
    return as_weight(attempt.columns["correct"]) == 1 and attempt.columns["finish_reason"] == "stop"


def with_golds_for_unsolved(
    problems: Sequence[Problem], key: Callable[[Problem], str]
) -> Sequence[Problem]:
    """Return the rows, with one for each problem that no attempt solved made an ordinary row.

    That row's gold is then its demonstration, so the hardest problems are not left out. An episode
    is not replaced so: the gold alone would teach the model to answer without its tools.
    """
    attempts = partial(filter, is_attempt, problems)
    shown = {key(attempt) for attempt in attempts() if _is_right(attempt)}
    if all(key(attempt) in shown for attempt in attempts()):
        return problems

    def as_row(problem: Problem) -> Problem:
        if not is_attempt(problem) or "turns" in problem.columns or key(problem) in shown:
            return problem
        shown.add(key(problem))
        columns = {k: v for k, v in problem.columns.items() if k not in _ATTEMPT_COLUMNS}
        return replace(problem, columns=columns)

    return Store(map(as_row, problems))


def reply(text: str) -> list[Message]:
    return [{"role": "assistant", "content": text}]
