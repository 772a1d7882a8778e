"""The grader decides what the model is asked, what counts as success, and the reward."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from typing import Any

import numpy as np

from groupwise.algorithm.advantages import judged
from groupwise.config import GraderSpec
from groupwise.data import demonstrations as shown
from groupwise.data.answer_lists import refuse_open_lists
from groupwise.data.answers import bare_answer, worked_solution
from groupwise.data.columns import describe_columns
from groupwise.data.store import select
from groupwise.errors import GraderError, UsageError
from groupwise.rewards.answers.equivalence import (
    near_number,
    plain_number,
    same_answer,
    same_number,
)
from groupwise.rewards.answers.extraction import numbers_in
from groupwise.rewards.answers.text import is_text
from groupwise.rewards.builtin import Attempt, accuracy, exact_format, json_gold, json_match
from groupwise.rewards.golds import (
    as_listed,
    refuse_disallowed_golds,
    unmatchable_golds,
    warn_of_whole_replies,
)
from groupwise.rewards.markup import response_of
from groupwise.rewards.metric import Metric, by_reward, choose_metric
from groupwise.rewards.protocol import Context, Result, Reward
from groupwise.rewards.registry import FORMAT_REWARDS
from groupwise.rewards.scores import Assessment, Score, Scores
from groupwise.rollout.prompting import conversation
from groupwise.types import Completion, Group, Message, Problem

log = logging.getLogger(__name__)

NEAR = Fraction(1, 10)
"""A number this close to the gold one, as a share of it, is partly right."""


class Grader:
    """Scores completions with a run's rewards, and says which of them are right.

    The model is asked the row's own prompt, and is right if its answer is the gold one.
    `TaskGrader` leaves both to each row's task.
    """

    def __init__(
        self,
        options: GraderSpec,
        rewards: Mapping[str, Reward],
        *,
        metric: str | None,
        has_rl_steps: bool,
        tasks: bool = False,
    ) -> None:
        """`metric` is the one that the user asked for, if any."""
        self._options, self._rewards = options, rewards
        self._wanted_metric, self._has_rl_steps = metric, has_rl_steps
        given = dict(zip(rewards, options.reward_weights or (), strict=False))
        is_taught_alone = options.teacher is not None and given and not any(given.values())
        self.weights = dict.fromkeys(rewards, 0.0 if is_taught_alone else 1.0) | given
        self.metric = choose_metric(metric, rewards, self.weights, tasks=tasks)
        self.side_by_side = [name for name, reward in rewards.items() if reward.compare]
        self._gold_rules = {reward.on_gold for reward in rewards.values() if reward.on_gold}
        self.runs_users_code = any(reward.is_users for reward in rewards.values())

    def build_prompts(
        self, problems: Sequence[Problem], *, drop: bool = False
    ) -> Sequence[Problem]:
        """Return the problems as the model is to see them. `drop` leaves out unfit rows."""
        if self._gold_rules and "json_match" not in self._rewards:
            refuse_open_lists(problems, self._told)
        return problems

    def _told(self, problem: Problem) -> str:
        return "\n".join(str(turn["content"]) for turn in conversation(problem, self._options))

    def trainable(self, problems: Sequence[Problem]) -> Sequence[Problem]:
        """Return the problems that some reward can score, and warn of any others."""
        has_teacher = self._options.teacher is not None
        if not self._has_rl_steps or (has_teacher and not any(self.weights.values())):
            return problems  # No reward trains.
        needs = {name: reward.needs for name, reward in self._rewards.items() if reward.needs}
        met = {name: list(map(need.is_in, problems)) for name, need in needs.items()}
        for name, what in self.unmet_needs(problems).items():
            raise UsageError(
                f"The {name} reward needs each row's {what}, but no row has that; the columns are: "
                f"{', '.join(describe_columns(problems[0].columns))}. Add it, name it with "
                "--columns, or choose other rewards."
                + " For the teacher alone, set reward_weights=0."
                * has_teacher
            )
        is_alone = len(self._rewards) == 1 and not has_teacher
        fate = "are left out" if is_alone else "get only the other rewards"
        for name, need in needs.items():
            if missing := met[name].count(False):
                total = len(problems)
                log.warning(
                    "%d of %d problems have no %s, and %s.", missing, total, need.what, fate
                )
        if len(needs) < len(self._rewards) or has_teacher:
            return problems
        return select(problems, np.any(list(met.values()), axis=0))

    def unmet_needs(self, problems: Sequence[Problem]) -> dict[str, str]:
        """Return, for each reward that can score none of the problems, what the rows lack."""
        return {
            name: need.what
            for name, reward in self._rewards.items()
            if (need := reward.needs) and not any(map(need.is_in, problems))
        }

    def demonstrate(self, problem: Problem) -> list[Message] | None:
        """Return the turns that a warm-up learns for a problem, in the format asked for."""
        if (given := shown.reference_turns(problem)) or shown.is_attempt(problem):
            return given
        decider, answer = self.metric.decider, bare_answer(problem)
        response_format = self._options.response_format
        has_json = isinstance(response_format, dict) and isinstance(json_gold(problem), dict | list)
        if has_json or (decider == "json_match" and problem.accepted):
            answer = json.dumps(json_gold(problem), ensure_ascii=False, default=str)
        if answer and isinstance(response_format, list):
            answer = as_listed(answer, response_format)
        if response_format:
            return shown.reply(answer) if answer else None
        working = None if decider in ("exact_match", "json_match") else worked_solution(problem)
        if decider == "code_tests":
            working = working or problem.columns.get("code")
        elif answer and self.asks_for_format([problem]):
            think, tag = self._options.reasoning_tag, self._options.answer_tag
            steps = re.sub(rf"####[ \t]*{re.escape(answer)}(?!\S).*", "", working or "", flags=re.S)
            thought = f"<{think}>{steps.strip()}</{think}>\n" if working else ""
            is_tagged = working and f"<{tag}>" in working
            working = working if is_tagged else f"{thought}<{tag}>{answer}</{tag}>"
        return shown.reply(text) if (text := working or answer) else None

    def unmatchable(self, problems: Iterable[Problem]) -> set[str | None]:
        """Return the golds that no reply could match, where being right is the metric."""
        rules = self._gold_rules if self.metric.name == "accuracy" else ()
        return set(unmatchable_golds(problems, rules, self._options))

    def check_golds(self, problems: Sequence[Problem]) -> None:
        """Warn of golds that a reward compares, but that are whole replies."""
        self.check_format(problems)
        if self._gold_rules:
            warn_of_whole_replies(problems)

    def check_format(self, problems: Iterable[Problem]) -> None:
        """Refuse the rewards and the golds that no reply in `response_format` could satisfy."""
        if not (response_format := self._options.response_format):
            return
        for name in sorted(FORMAT_REWARDS & self._rewards.keys()):
            raise UsageError(
                f"The {name} reward looks for tags, which response_format rules out. Leave one out."
            )
        if rules := [*self._gold_rules, *[json_match] * ("json_match" in self._rewards)]:
            refuse_disallowed_golds(problems, rules, response_format, self._options)

    def score(self, groups: Sequence[Group], context: Context) -> Scores:
        """Return each completion's score.

        An episode whose environment broke says nothing of the model, so no reward sees it, and its
        score holds only the failure. Nor does any see one in which an agent raised, since that has
        no result. It is wrong, and scores lowest.
        """
        completions = (completion for group in groups for completion in group.completions)
        if failures := list(filter(None, map(_failure, completions))):
            log.warning("%d episodes broke, and are left out. %s", len(failures), failures[0])
        sound = [
            replace(group, completions=kept)
            for group in groups
            if (kept := tuple(filter(_has_result, group.completions)))
        ]
        scores = list(chain(*self._score(sound, context) if sound else ()))
        in_order, lowest = iter(scores), self._lowest(scores)

        def score_of(completion: Completion, problem: Problem) -> Score:
            if failure := _failure(completion):
                return Score(dict.fromkeys(self.weights), self.weights, failure=failure)
            if _has_result(completion):
                return next(in_order)
            can_be_right = self.metric.decider or problem.answer is not None
            return Score(lowest, self.weights, correct=0.0 if can_be_right else None)

        return [[score_of(c, group.problem) for c in group.completions] for group in groups]

    def _lowest(self, scores: Sequence[Score]) -> dict[str, float]:
        """Return each reward's worst value among the scores, or 0 if that is worse."""
        return {
            name: (min if weight >= 0 else max)([0.0, *judged(s.rewards[name] for s in scores)])
            for name, weight in self.weights.items()
        }

    def _score(self, groups: Sequence[Group], context: Context) -> Scores:
        attempts = self._attempts(groups)
        started = {name: reward.start(attempts, context) for name, reward in self._rewards.items()}
        assessments = self.assess(groups, attempts)
        results: dict[str, Sequence[Result]] = {}
        for name, finish in started.items():
            try:
                results[name] = finish(assessments)
            except GraderError as error:
                results[name] = [error] * len(attempts)
        for name, column in context.columns.items():
            if len(column) != len(attempts):
                raise UsageError(
                    f"log_extra({name!r}) got {len(column)} values for {len(attempts)} "
                    "completions. Give one each."
                )
        scores = [
            Score(
                values={},
                weights=self.weights,
                extra={name: column[index] for name, column in context.columns.items()},
                **vars(assessment),
            )
            for index, assessment in enumerate(assessments)
        ]
        return self._with_results(groups, scores, results)

    def compare(self, groups: Sequence[Group], scores: Scores, rivals: Sequence[Group]) -> Scores:
        """Return `scores` with the rewards that judge a reply against its rival's added."""
        ours, theirs = self._attempts(groups), self._attempts(rivals)
        results = {n: r.compare(ours, theirs) for n, r in self._rewards.items() if r.compare}
        return self._with_results(groups, list(chain(*scores)), results) if results else scores

    def assess(self, groups: Sequence[Group], attempts: Sequence[Attempt]) -> list[Assessment]:
        """Return each attempt's answer and verdict. `attempts` are the groups' completions."""
        if self.metric.decider:  # `correct` comes with that reward's values.
            return [
                Assessment(answer=attempt.whole_answer, well_formed=bool(exact_format(attempt)))
                for attempt in attempts
            ]
        return [
            Assessment(
                answer=attempt.answer,
                correct=accuracy(attempt),
                well_formed=bool(exact_format(attempt)),
                format_error=accuracy(attempt) == 0 and _may_be_misread(attempt),
                failure=str(attempt.checked) if isinstance(attempt.checked, GraderError) else None,
                timed_out=attempt.checked == "timeout",
            )
            for attempt in attempts
        ]

    def metric_given(self, correct: Sequence[float | None]) -> Metric:
        """Return the metric, or the mean reward if these verdicts show there is no accuracy."""
        if self.metric.name != "accuracy" or not correct or self._has_accuracy(correct):
            return self.metric
        if self._wanted_metric and all(value is None for value in correct):
            raise UsageError(
                "metric is accuracy, but no held-out reply could be found right or wrong. Give "
                "the problems answers, or set metric=reward."
            )
        return self.metric if self._wanted_metric else by_reward(self.weights)

    def _has_accuracy(self, correct: Sequence[float | None]) -> bool:
        return any(value is not None for value in correct)

    def _attempts(self, groups: Sequence[Group]) -> list[Attempt]:
        return [
            Attempt(group, completion, self._options)
            for group in groups
            for completion in group.completions
        ]

    def _with_results(
        self, groups: Sequence[Group], scores: list[Score], results: Mapping[str, Sequence[Result]]
    ) -> Scores:
        """Return the scores by group, with each reward's result, or its failure, put in."""
        failures = []
        for index, score in enumerate(scores):
            outcomes = {name: column[index] for name, column in results.items()}
            errors = [
                str(result) for result in outcomes.values() if isinstance(result, GraderError)
            ]
            values = {n: None if isinstance(v, GraderError) else v for n, v in outcomes.items()}
            failure = score.failure or next(iter(errors), None)
            score = replace(score, values={**score.values, **values}, failure=failure)
            mark = score.rewards.get(self.metric.decider or "")
            if mark is not None:
                score = replace(score, correct=float(mark >= 1))
            scores[index] = score
            failures += [failure] if failure else []
        if failures:
            log.warning(
                "A grader failed on %d of %d completions, which are left out rather than counted "
                "wrong. %s",
                len(failures),
                len(scores),
                failures[0],
            )
        in_order = iter(scores)
        return [[next(in_order) for _ in group.completions] for group in groups]

    def asks_for_format(self, problems: Sequence[Problem]) -> bool:
        """Whether a reward or a prompt calls for tags."""
        messages = (
            message for problem in problems for message in conversation(problem, self._options)
        )
        tag = f"<{self._options.answer_tag}>"
        return bool(FORMAT_REWARDS & self._rewards.keys()) or any(
            tag in message["content"] for message in messages
        )

    def same_answer(self, first: str, second: str) -> bool:
        return same_answer(first, second, self._options.answer_tolerance)

    def is_near(self, answer: str | None, gold: str | None) -> bool:
        return near_number(answer, gold, NEAR)

    def can_vote(self, task: str | None) -> bool:
        """Whether the commonest of several attempts' answers means anything."""
        return self.metric.decider != "code_tests"

    def training_columns(
        self, group: Group, completion: Completion, score: Score
    ) -> dict[str, Any]:
        """Return the columns that let an evaluation's attempt serve as training data."""
        if score.correct is None:
            return {}
        solution = response_of(
            Attempt(group, completion, self._options).reply, self._options.reasoning_tag
        )
        return {"model_solution": solution, "is_correct": bool(score.correct)}


def _failure(completion: Completion) -> str | None:
    return completion.transcript.failure if completion.transcript else None


def _has_result(completion: Completion) -> bool:
    return not (_failure(completion) or (completion.agent and completion.agent.error))


def _may_be_misread(attempt: Attempt) -> bool:
    """Return whether a wrong reply may be wrong only in form: its answer went unread."""
    problem, written = attempt.group.problem, numbers_in(attempt.completion.text)
    gold = problem.answer or ""
    if is_text(gold):
        return False
    if attempt.answer is None or (not written and plain_number(gold) is not None):
        return True
    asked = " ".join(message["content"] for message in problem.messages)
    return any(same_number(number, gold) for number in written - numbers_in(asked))
