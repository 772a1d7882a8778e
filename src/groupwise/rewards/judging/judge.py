"""The rewards judge, which marks each reply alone, and judge_rank, which sees a whole group."""

import random
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from groupwise.errors import GraderError, UsageError
from groupwise.rewards.builtin import Attempt
from groupwise.rewards.judging.marks import (
    CAUTION,
    about,
    ask,
    quoted,
    read_mark,
    read_marks,
    verdict_schema,
)
from groupwise.rewards.judging.rubric import Criterion, Rubric, from_option, from_row
from groupwise.rewards.protocol import AwaitValues, Context, Result, Reward, RowRequirement
from groupwise.rewards.resources import Resources
from groupwise.rollout.prompting import conversation
from groupwise.types import Schema

TIE = 0.5
_SYSTEM = f"You mark replies to a request by a rubric. {CAUTION}"
_DEFAULT = [Criterion("The reply does all that was asked, correctly, and without padding.")]


def judge(resources: Resources) -> Reward:
    """Return the reward that marks each reply from 0 to 1 by the rubric."""
    marker = Judge(resources, "judge")
    need = RowRequirement("rubric", lambda problem: bool(marker.rubric or from_row(problem)))
    return Reward(lambda attempts, _: lambda _: marker.mark(attempts), needs=need)


def judge_rank(resources: Resources) -> Reward:
    """Return the reward that marks a reply from 0 to 1 beside the rest of its group.

    Such marks have no scale across groups, so an evaluation compares with a rival's reply instead.
    """
    ranker = Judge(resources, "judge_rank")

    def start(attempts: Sequence[Attempt], context: Context) -> AwaitValues:
        if context.evaluating:
            return lambda _: [None] * len(attempts)
        return lambda _: ranker.rank(attempts, context.step)

    return Reward(start, compare=ranker.compare)


class ReplyList(NamedTuple):
    """Replies to one problem, in the order in which the judge reads them."""

    attempt: Attempt
    replies: list[str]


class Judge:
    def __init__(self, resources: Resources, name: str) -> None:
        if not resources.has_judge:
            raise UsageError(f"The {name} reward needs a judge. Give judge_model or judge_url.")
        self._options = options = resources.options
        self.rubric = from_option(resources.rubric)
        self._model, self._max_tokens = resources.judge, options.judge_max_length
        self._asks_for_json = bool(options.judge_url)
        """Only a server can hold a model to a schema. Left free, small ones keep to plain text."""

    def mark(self, attempts: Sequence[Attempt]) -> list[Result]:
        """Return each attempt's weighted mark.

        Each criterion is a question of its own, and equal questions are asked once.
        """
        rubrics = [from_row(attempt.group.problem) or self.rubric for attempt in attempts]
        questions = [
            [self._question(attempt, criterion.text) for criterion in rubric if _text(attempt)]
            for attempt, rubric in zip(attempts, rubrics, strict=True)
        ]
        distinct = {
            question: attempt
            for attempt, asked in zip(attempts, questions, strict=True)
            for question in asked
        }
        schemas = [verdict_schema(["score"])] * len(distinct)
        verdicts = dict(zip(distinct, self._ask(distinct.items(), schemas), strict=True))
        results: list[Result] = []
        for attempt, rubric, asked in zip(attempts, rubrics, questions, strict=True):
            try:
                marks = [read_mark(verdicts[question], _text(attempt)) for question in asked]
                results.append(_weighted(rubric, marks))
            except GraderError as error:
                results.append(error)
        return results

    def rank(self, attempts: Sequence[Attempt], step: int) -> list[Result]:
        """Return each attempt's mark within its group.

        A group is shuffled against the judge's position bias, and asked about again if the marks
        cannot be read.
        """
        groups = [
            list(members) for _, members in groupby(attempts, lambda attempt: id(attempt.group))
        ]
        marks: dict[int, dict[str, float] | GraderError] = {}
        for turn in range(2):
            waiting = [n for n in range(len(groups)) if not isinstance(marks.get(n), dict)]
            reply_lists = [
                ReplyList(groups[n][0], sorted(set(map(_text, groups[n])) - {""})) for n in waiting
            ]
            for reply_list in reply_lists:
                seed = ascii((self._options.seed, step, turn, reply_list.replies))
                random.Random(seed).shuffle(reply_list.replies)
            marks.update(zip(waiting, self._marks(reply_lists), strict=True))
        results: list[Result] = []
        for number, group in enumerate(groups):
            if isinstance(by_reply := marks[number], GraderError):
                results += [by_reply] * len(group)
            else:
                results += [by_reply.get(_text(attempt), 0) for attempt in group]
        return results

    def compare(self, attempts: Sequence[Attempt], rivals: Sequence[Attempt]) -> list[Result]:
        """Each attempt's share of wins over its rival, in both orders. A tie is a half."""
        pairs = [
            ReplyList(ours, [_text(ours), _text(theirs)])
            for ours, theirs in zip(attempts, rivals, strict=True)
        ]
        reply_lists = [
            ReplyList(attempt, [reply for reply in dict.fromkeys(replies[::order]) if reply])
            for attempt, replies in pairs
            for order in (1, -1)
        ]
        marks = iter(self._marks(reply_lists))
        return [_wins(replies[0], replies[1], list(islice(marks, 2))) for _, replies in pairs]

    def _marks(self, reply_lists: Sequence[ReplyList]) -> list[dict[str, float] | GraderError]:
        """Return each list's marks by reply. A lone reply is a tie, and the judge is not asked."""
        contested = [listed for listed in reply_lists if len(listed.replies) > 1]
        schemas = [verdict_schema(_keys(listed.replies)) for listed in contested]
        questions = [(self._ranking(listed), listed.attempt) for listed in contested]
        verdicts = iter(self._ask(questions, schemas))
        marks: list[dict[str, float] | GraderError] = []
        for _, replies in reply_lists:
            count = len(replies)
            try:
                values = read_marks(next(verdicts), replies) if count > 1 else [TIE] * count
                marks.append(dict(zip(replies, values, strict=True)))
            except GraderError as error:
                marks.append(error)
        return marks

    def _ask(
        self, questions: Iterable[tuple[str, Attempt]], schemas: Sequence[Schema]
    ) -> list[str | GraderError]:
        prompts = [about(on.group.problem, text, "judge", _SYSTEM) for text, on in questions]
        return ask(self._model, prompts, self._max_tokens, schemas)

    def _question(self, attempt: Attempt, criterion: str) -> str:
        form = 'Give one short reason, then end with "Score:" and your number.'
        if self._asks_for_json:
            form = _json_form(["score"])
        return (
            f"{self._request(attempt)}\n\nThe reply:\n{quoted(_text(attempt))}\n\n"
            f"The rubric:\n{criterion}\n\nHow well does the rubric describe the reply, from 0 (not "
            f"at all) to 10 (fully)? {form}"
        )

    def _ranking(self, reply_list: ReplyList) -> str:
        attempt, replies = reply_list
        rubric = from_row(attempt.group.problem) or self.rubric or _DEFAULT
        criteria = [f"- {text} (weight {weight:g})" for text, weight in rubric]
        shown = [f"Reply {number}:\n{quoted(text)}" for number, text in enumerate(replies, 1)]
        form = 'End with a line for each, such as "Reply 1: N".'
        if self._asks_for_json:
            form = _json_form(_keys(replies))
        return "\n\n".join(
            [
                self._request(attempt),
                *shown,
                "\n".join(["The rubric:", *(criteria if rubric[1:] else [rubric[0].text])]),
                f"Mark each of the {len(replies)} replies from 0 (worst) to 10 (best) by the "
                f"rubric, and a better one higher. {form}",
            ]
        )

    def _request(self, attempt: Attempt) -> str:
        problem = attempt.group.problem
        turns = [f"{m['role']}: {m['content']}" for m in conversation(problem, self._options)]
        request = "The request:\n" + quoted("\n".join(turns))
        gold = "\nor: ".join(problem.accepted) or problem.answer
        return f"{request}\n\nA reference answer:\n{quoted(gold)}" if gold else request


def _text(attempt: Attempt) -> str:
    return attempt.response.strip()


def _keys(replies: Sequence[str]) -> list[str]:
    return [f"reply_{number}" for number in range(1, len(replies) + 1)]


def _json_form(keys: Sequence[str]) -> str:
    """Return the instruction that goes with a schema, which a server does not show its model."""
    marks = ", ".join(f'"{key}"' for key in keys)
    return f'Answer in JSON, with one short sentence under "reason" and a number under {marks}.'


def _weighted(rubric: Rubric, marks: Sequence[float]) -> float | None:
    """Return the marks' weighted mean, or None with no rubric. A blank reply has no marks, so 0."""
    if not rubric:
        return None
    earned = sum(part.weight * mark for part, mark in zip(rubric, marks, strict=False))
    return max(0.0, earned) / sum(part.weight for part in rubric if part.weight > 0)


def _wins(ours: str, theirs: str, orders: Sequence[dict[str, float] | GraderError]) -> Result:
    """Return the share of the orders in which `ours` was marked higher. A tie is a half."""
    total = 0.0
    for marks in orders:
        if isinstance(marks, GraderError):
            return marks
        gap = marks.get(ours, -1) - marks.get(theirs, -1)
        total += TIE if gap == 0 else gap > 0
    return total / len(orders)
