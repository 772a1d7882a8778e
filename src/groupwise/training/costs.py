"""The seconds that each part of a run should take, from the speed of its first sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from groupwise.config import Config
from groupwise.runs.evaluation import CURVE_SIZE
from groupwise.runs.forecast import Savings, learned_share, skips_flat_groups
from groupwise.training import replay
from groupwise.training.golds import GoldLengths
from groupwise.training.trial import Trial

LEARNED_AFTER_WARM_UP = 0.35
"""The share of groups that are not flat, once a warm-up has made most replies right."""
DISTINCT_AFTER_WARM_UP = 0.3
"""The share of a group's tokens that are then computed, since equal replies are computed once."""


@dataclass(frozen=True)
class Costs:
    config: Config
    trial: Trial
    golds: GoldLengths | None
    """After a warm-up, the model's replies are taken to be as long as these."""
    keeps_images: bool = False
    """Whether the features of all the run's images stay cached, so that each is encoded once."""

    @property
    def warm_up_step(self) -> float:
        size = self.config.sft_batch_size
        tokens = self.trial.prompt_tokens(size) + size * self._warmed_up_lengths()[0]
        tokens += replay.per_step(self.config) * replay.USUAL_TOKENS
        return tokens * self.trial.speed.learned_token + size * self.trial.speed.encoded_prompt

    @property
    def sampling(self) -> float:
        """Of one batch, with its scoring and any reference or teacher."""
        config, speed, (tokens, longest) = self.config, self.trial.speed, self._batch()
        completions = config.groups_per_step * config.group_size
        beside = tokens * speed.compared_token + config.groups_per_step * speed.encoded_prompt
        return speed.sampling(tokens, longest, completions) + beside

    @property
    def learning(self) -> float:
        share = learned_share(self.trial.experience.metrics["flat_groups"], self.config)
        if self.config.has_warm_up and skips_flat_groups(self.config):
            share = LEARNED_AFTER_WARM_UP
        return share * self._batch()[0] * self.trial.speed.learned_token

    @property
    def rl_step(self) -> float:
        return self.sampling / self.config.updates_per_batch + self.learning

    def evaluation(self, problems: int, *, is_trained: bool) -> float:
        config = self.config
        mean, longest = self._untrained_lengths(config.answer_budget)
        if is_trained:
            mean, longest = self._training_lengths()
        rows = problems * config.eval_samples
        tokens = self.trial.prompt_tokens(problems) + rows * mean
        is_cached = is_trained and self.keeps_images
        encoding = 0.0 if is_cached else problems * self.trial.speed.encoded_prompt
        return self.trial.speed.sampling(tokens, longest, rows) + encoding if problems else 0.0

    def savings(self, problems: int, held_out: int, warm_up_steps: int) -> Savings:
        """Return what cached images take off `warm_up_step` and `rl_step`, which assume none."""
        config, seconds = self.config, self.trial.speed.encoded_prompt
        if not seconds:
            return Savings()
        reuse, batch = config.updates_per_batch, config.groups_per_step
        draws = [config.sft_batch_size] * warm_up_steps
        draws += [0 if step % reuse else batch for step in range(config.steps)]
        cached, unseen = [], problems
        for count in draws:
            cached.append(max(0, count - unseen) * self.keeps_images)
            unseen = max(0, unseen - count)
        if draws and not warm_up_steps:  # RL begins with the first sample's problems.
            cached[0] = max(cached[0], min(batch, len(self.trial.groups)))
        return Savings([n * seconds for n in cached], held_out * seconds * self.keeps_images)

    def later_evaluations(self, sizes: Sequence[int]) -> tuple[int, float]:
        """Return the number and the seconds of those after the first, on sets of these sizes."""
        config = self.config
        ends = 1 + config.has_warm_up
        during = math.ceil(config.steps / config.eval_every) - 1 if config.eval_every else 0
        seconds = sum(
            ends * self.evaluation(size, is_trained=True)
            + during * self.evaluation(min(size, CURVE_SIZE), is_trained=True)
            for size in sizes
        )
        return ends + during, seconds

    def _batch(self) -> tuple[float, float]:
        """Return the tokens that an RL batch computes, and its longest reply's."""
        groups, (mean, longest) = self.config.groups_per_step, self._training_lengths()
        distinct = self.config.group_size * (
            DISTINCT_AFTER_WARM_UP if self.config.has_warm_up else 1
        )
        return self.trial.prompt_tokens(groups) + groups * distinct * mean, longest

    def _training_lengths(self) -> tuple[float, float]:
        if self.config.has_warm_up:
            return self._warmed_up_lengths()
        return self._untrained_lengths(self.config.max_completion_length)

    def _warmed_up_lengths(self) -> tuple[float, float]:
        if not self.golds:
            return self._untrained_lengths(self.config.max_completion_length)
        return self.golds.mean, self.golds.longest

    def _untrained_lengths(self, limit: int) -> tuple[float, float]:
        finished = self.trial.finished_lengths
        are_all_finished = len(finished) == len(self.trial.completions)
        return self.trial.mean_length(limit), min(
            limit, finished[-1]
        ) if are_all_finished else limit
