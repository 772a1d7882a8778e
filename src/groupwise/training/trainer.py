"""The two halves of a GRPO step, for a loop of your own."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from groupwise.backends.protocols import Progress, no_progress
from groupwise.config import Config
from groupwise.data.problems import to_problem
from groupwise.errors import UsageError
from groupwise.rewards.custom import Context
from groupwise.rewards.scores import Score
from groupwise.rewards.values import check_values
from groupwise.training.engine import Engine, Scores
from groupwise.types import Completion, Group, TokenIds


class Trainer:
    """Loads `config.model`, ready to tune. Alternate `generate` and `update` to train it.

    A model that is passed already loaded is trained in place.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._stepper = Engine(config)
        self._rescored: dict[tuple[TokenIds, Completion], Completion] = {}
        """The last update's completions, as the learner saw them."""

    @property
    def step(self) -> int:
        """The number of updates made."""
        return self._stepper.learner.version

    def generate(self, prompts: Sequence[Any], *, progress: Progress = no_progress) -> list[Group]:
        """Sample `group_size` completions for each prompt: text, a list of messages, or a row."""
        if isinstance(prompts, str | dict):
            raise UsageError("generate takes a list of prompts. Put this one in a list.")
        problems = [to_problem(prompt, f"Prompt {i}") for i, prompt in enumerate(prompts, 1)]
        return self._stepper.start(self._stepper.rubric.pose(problems))(progress)

    def update(
        self,
        groups: Sequence[Group],
        rewards: Sequence[Sequence[Any]] | None = None,
        *,
        progress: Progress = no_progress,
    ) -> dict[str, Any]:
        """Make one optimiser step, and return its metrics.

        `rewards` has a list for each group, with an entry for each completion: a number, a list of
        (end, score) pairs for its steps, or None for no verdict. Left out, it comes from the
        config's rewards.
        """
        if not groups or any(len(group.completions) < 2 for group in groups):
            raise UsageError("update needs at least one group, each of two or more completions.")
        scores = self._score(groups) if rewards is None else _as_scores(groups, rewards)
        metrics, batch = self._stepper.learn(
            self._stepper.weigh([self._recall(group) for group in groups], scores), progress
        )
        self._rescored = {
            (group.prompt_ids, given): seen
            for group, learned in zip(groups, batch.groups, strict=True)
            for given, seen in zip(group.completions, learned.completions, strict=True)
        }
        return metrics

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter in PEFT's format, or a fully tuned model, with the tokenizer."""
        self._stepper.save(Path(folder))

    def _recall(self, group: Group) -> Group:
        seen = (self._rescored.get((group.prompt_ids, each), each) for each in group.completions)
        return replace(group, completions=tuple(seen))

    def _score(self, groups: Sequence[Group]) -> Scores:
        scores = self._stepper.rubric.score(groups, Context(self.step, self.config.steps))
        if all(score.reward is None for group in scores for score in group):
            raise UsageError("No reward judged these prompts. Give them answers, or pass rewards.")
        return scores


def _as_scores(groups: Sequence[Group], rewards: Sequence[Sequence[Any]]) -> Scores:
    if len(rewards) != len(groups):
        raise UsageError(
            f"rewards has {len(rewards)} entries for {len(groups)} groups. Give a list per group."
        )
    scores = []
    for number, (group, values) in enumerate(zip(groups, rewards, strict=True), 1):
        texts = [completion.text for completion in group.completions]
        verdicts = check_values(values, texts, f"For group {number}, rewards has")
        scores.append([Score({"given": verdict}, {"given": 1.0}) for verdict in verdicts])
    return scores
