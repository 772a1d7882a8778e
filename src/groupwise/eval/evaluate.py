"""Measure a model on held-out problems, with training's own sampler, prompts and graders."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from groupwise.algorithm.advantages import mean
from groupwise.backends.protocols import Progress, no_progress
from groupwise.config import Config
from groupwise.config.presets import SAMPLING_PRESETS
from groupwise.eval.attempts import attempt_row, main_metrics
from groupwise.rewards.answers.equivalence import plain_number, same_number
from groupwise.rewards.answers.extraction import numbers_in
from groupwise.rewards.builtin import Attempt
from groupwise.rewards.custom import Context
from groupwise.rewards.metrics import grading_metrics
from groupwise.rewards.rubric import Rubric
from groupwise.rewards.scores import Score
from groupwise.rollout.collector import Collector
from groupwise.rollout.rendering import Prompt
from groupwise.types import Completion, Group

ROOM_TO_FINISH = 512


def answer_budget(config: Config) -> int:
    """Tokens for an evaluated answer. Cutting the baseline short would flatter any training."""
    return config.eval_max_completion_length or max(config.max_completion_length, ROOM_TO_FINISH)


@dataclass(frozen=True)
class Evaluation:
    groups: list[Group]
    scores: list[list[Score]]
    rubric: Rubric

    def per_problem(self) -> dict[str, list[float | None]]:
        """What a paired comparison with another evaluation needs."""
        return {
            "correct": [mean(score.correct for score in group) for group in self.scores],
            "rewards": [mean(score.reward for score in group) for group in self.scores],
            "slips": [
                mean(map(partial(_is_slip, group), group.completions, scores))
                for group, scores in zip(self.groups, self.scores, strict=True)
            ],
        }

    def figures(self) -> dict[str, Any]:
        problems = [
            [
                attempt_row(Attempt(group, completion, self.rubric.options), score)
                for completion, score in zip(group.completions, scores, strict=True)
            ]
            for group, scores in zip(self.groups, self.scores, strict=True)
        ]
        return {
            **main_metrics(problems),
            "format_asked": self.rubric.asks_for_format([group.problem for group in self.groups]),
            **grading_metrics(self.groups, self.scores),
        }


def _is_slip(group: Group, completion: Completion, score: Score) -> bool:
    """Whether a wrong answer may be one of form: none was read, or the right one stands unread."""
    gold = group.problem.answer
    if gold is None or score.correct != 0:
        return False
    if group.problem.task:  # What it reads is not the last number, and may not be a number.
        return score.components.get("format") == 0 and score.answer is None
    written = numbers_in(completion.text)
    if score.answer is None or (not written and plain_number(gold) is not None):
        return True
    asked = " ".join(message["content"] for message in group.problem.messages)
    return any(same_number(number, gold) for number in written - numbers_in(asked))


def evaluate(
    collector: Collector,
    rubric: Rubric,
    prompts: Sequence[Prompt],
    max_tokens: int,
    *,
    context: Context | None = None,
    progress: Progress = no_progress,
) -> Evaluation:
    options = rubric.options
    groups = collector.sample(
        prompts,
        count=options.eval_samples,
        max_tokens=max_tokens,
        progress=progress,
        **SAMPLING_PRESETS[options.eval_preset],
    )
    return Evaluation(groups, rubric.score(groups, context), rubric)
