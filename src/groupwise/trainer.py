"""The two halves of a GRPO step, for the built-in loop and for yours."""

import logging
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from groupwise.algorithm.advantages import Rewards, group_advantages, is_flat
from groupwise.algorithm.schedule import learning_rate
from groupwise.algorithm.targets import build_targets
from groupwise.config import Config
from groupwise.data.problems import to_problem
from groupwise.errors import UsageError
from groupwise.protocols import Progress, no_progress
from groupwise.records import Group
from groupwise.rewards.custom import Context, check_rewards
from groupwise.rewards.rubric import Rubric, mean
from groupwise.rollouts import Rollouts

log = logging.getLogger(__name__)


class Trainer:
    """Loads `config.model` with a LoRA adapter. Alternate `generate` and `update` to train it.

    A model that is passed already loaded gets the adapter in place.
    """

    def __init__(self, config: Config) -> None:
        if config.temperature == 0:
            raise UsageError("At temperature 0 a group's completions are all the same. Try 1.")
        self.config = config
        self._rubric = Rubric(config, config)
        self._rollouts = Rollouts(config, training=True)
        self._learner = self._rollouts.backend.learner
        self._batches_drawn = 0

    @property
    def step(self) -> int:
        """The number of updates made."""
        return self._learner.version

    def generate(self, prompts: Sequence[Any], *, progress: Progress = no_progress) -> list[Group]:
        """Sample `group_size` completions for each prompt: text, a list of messages, or a row."""
        if isinstance(prompts, str | dict):
            raise UsageError("generate takes a list of prompts. Put this one in a list.")
        problems = [to_problem(prompt, f"Prompt {i}") for i, prompt in enumerate(prompts, 1)]
        self._batches_drawn += 1
        return self._rollouts.sample(
            self._rollouts.prompts(problems),
            count=self.config.group_size,
            temperature=self.config.temperature,
            max_tokens=self.config.max_completion_length,
            stream=(self.step, self._batches_drawn),
            to_learn=True,
            progress=progress,
        )

    def update(
        self,
        groups: Sequence[Group],
        rewards: Sequence[Rewards] | None = None,
        *,
        progress: Progress = no_progress,
    ) -> dict[str, Any]:
        """Make one optimiser step, and return its metrics.

        `rewards` has a list for each group, with a number (or None, for no verdict) for each
        completion. Left out, it comes from the config's rewards.
        """
        config = self.config
        rewards = self._rewards(groups, rewards)
        advantages = group_advantages(rewards, config.advantage_scaling)
        targets = build_targets(groups, advantages, config, config.max_completion_length, self.step)
        rate = learning_rate(self.step, config)
        if self.step == config.steps and config.schedule != "constant":
            log.warning(
                "The %s schedule has reached zero. Raise steps to learn on.", config.schedule
            )
        update = self._learner.step(targets, rate, progress)
        self._batches_drawn = 0

        completions = [completion for group in groups for completion in group.completions]
        if config.mask_truncated and all(completion.truncated for completion in completions):
            log.warning(
                "Step %d learned nothing: every completion was cut off, and mask_truncated leaves "
                "those out. Raise max_completion_length.",
                self.step,
            )
        if update.skipped:
            log.warning(
                "Step %d was skipped: its gradient was not finite. If this recurs, lower "
                "learning_rate.",
                self.step,
            )
        tokens = sum(len(completion.ids) for completion in completions)
        return {
            "step": self.step,
            "reward": mean(reward for group in rewards for reward in group),
            "flat_groups": statistics.fmean(map(is_flat, rewards)),
            "truncated": statistics.fmean(completion.truncated for completion in completions),
            "completion_tokens": tokens,
            "completion_length": tokens / len(completions),
            # The mean surprise of sampled tokens estimates the entropy, at no cost.
            "entropy": -sum(sum(completion.logprobs) for completion in completions) / tokens,
            "kl": update.kl,
            "policy_loss": update.policy_loss,
            "loss": update.policy_loss + config.beta * (update.kl or 0.0),
            "clipped": update.clipped,
            "grad_norm": update.grad_norm,
            "learning_rate": rate,
            "skipped": update.skipped,
            "reference_seconds": update.reference_seconds,
        }

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter in PEFT's format, with the tokenizer."""
        self._learner.save_adapter(Path(folder))
        self._rollouts.codec.save_tokenizer(Path(folder))

    def _rewards(self, groups: Sequence[Group], given: Sequence[Rewards] | None) -> list[Rewards]:
        if not groups or any(len(group.completions) < 2 for group in groups):
            raise UsageError("update needs at least one group, each of two or more completions.")
        if given is None:
            scores = self._rubric.score(groups, Context(self.step, self.config.steps))
            if all(score.reward is None for group in scores for score in group):
                raise UsageError(
                    "No reward judged these prompts. Give them answers, or pass rewards."
                )
            return [[score.reward for score in group] for group in scores]
        if len(given) != len(groups):
            raise UsageError(
                f"rewards has {len(given)} entries for {len(groups)} groups. Give a list per group."
            )
        return [
            check_rewards(values, len(group.completions), f"For group {number}, rewards has")
            for number, (group, values) in enumerate(zip(groups, given, strict=True), 1)
        ]
