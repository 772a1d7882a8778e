"""The parts of a step, which `Trainer` and the loop share: sample, weigh the scores, learn."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from groupwise.algorithm.advantages import Rewards, group_advantages, mean
from groupwise.algorithm.schedule import learning_rate
from groupwise.algorithm.shaping import credit_to_go, overlong_penalty, step_advantages
from groupwise.algorithm.targets import build_targets, per_token
from groupwise.backends.common.model_config import add_older_terms
from groupwise.backends.protocols import Progress, no_progress
from groupwise.config import Config
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.scoring import DataParallelRubric
from groupwise.errors import UsageError
from groupwise.rewards.rubric import Rubric
from groupwise.rewards.scores import Score, has_zero_variance
from groupwise.rollout.collector import Collector, PendingGroups
from groupwise.rollout.rendering import check_vocabulary
from groupwise.types import (
    Advantage,
    Batch,
    Completion,
    Group,
    Problem,
    Target,
    TargetGroup,
    Update,
)

log = logging.getLogger(__name__)

Scores = Sequence[Sequence[Score]]
"""For each group, each completion's."""


class Engine:
    def __init__(self, config: Config, workers: WorkerGroup | None = None) -> None:
        if config.temperature == 0:
            raise UsageError("At temperature 0 a group's completions are all the same. Try 1.")
        self.config = config
        self.rubric = DataParallelRubric(config, workers) if workers else Rubric(config)
        self.collector = Collector(config, training=True, workers=workers)
        if config.reference_model is not None:
            check_vocabulary(self.collector.renderer.tokenizer, config.reference_model)
        self.learner = self.collector.backend.learner
        self._batches_drawn = 0

    def start(self, problems: Sequence[Problem]) -> PendingGroups:
        """Ask for a group of completions on each problem."""
        config = self.config
        self._batches_drawn += 1
        return self.collector.start(
            self.collector.prompts(problems),
            count=config.group_size,
            temperature=config.temperature,
            max_tokens=config.max_completion_length,
            stream=(self.learner.version, self._batches_drawn),
            to_learn=not config.lora_dropout,  # The learner's pass would not be the sampler's.
        )

    def weigh(self, groups: Sequence[Group], scores: Scores) -> Batch:
        """Turn scores into advantages."""
        config = self.config
        flat = [has_zero_variance(group) for group in scores]
        figures = _describe(groups, scores) | {"flat_groups": statistics.fmean(flat)}
        kept = [i for i in range(len(groups)) if not (config.dynamic_sampling and flat[i])]
        learned, judged = [groups[i] for i in kept], [scores[i] for i in kept]

        penalties, penalty_figures = self._penalties(learned)
        rewards = [
            [
                None if s.reward is None else (s.outcome or 0.0) - p
                for s, p in zip(*pair, strict=True)
            ]
            for pair in zip(judged, penalties, strict=True)
        ]
        found = dict(zip(kept, self._advantages(learned, judged, rewards), strict=True))
        return Batch(
            groups=list(groups),
            advantages=[found.get(i, [0.0] * len(g.completions)) for i, g in enumerate(groups)],
            dropped=[i for i in range(len(groups)) if i not in found],
            figures=figures | penalty_figures,
        )

    def learn(self, batch: Batch, progress: Progress = no_progress) -> tuple[dict[str, Any], Batch]:
        """Make one optimiser step. Returns its metrics, and the batch for a further one."""
        config, step = self.config, self.learner.version
        kept = [i for i in range(len(batch.groups)) if i not in batch.dropped]
        groups, advantages = [batch.groups[i] for i in kept], [batch.advantages[i] for i in kept]
        targets = build_targets(groups, advantages, config, config.max_completion_length, step)
        rate = learning_rate(step, config)
        if step == config.steps and config.schedule != "constant":
            log.warning(
                "The %s schedule has reached zero. Raise steps to learn on.", config.schedule
            )
        update = self.learner.step(targets, rate, progress)
        self._batches_drawn = 0
        batch = replace(batch, figures=_mismatch(batch, update, step) | batch.figures)

        if config.mask_truncated and batch.figures["truncated"] == 1:
            log.warning(
                "Step %d learned nothing: every completion was cut off, and mask_truncated leaves "
                "those out. Raise max_completion_length.",
                step + 1,
            )
        if update.skipped:
            log.warning(
                "Step %d was skipped: its gradient was not finite. If this recurs, lower "
                "learning_rate.",
                step + 1,
            )
        metrics = {
            "step": step + 1,
            **batch.figures,
            "kl": batch.figures.get("kl", update.kl),
            "policy_loss": update.policy_loss,
            "loss": update.loss,
            "clipped": update.clipped,
            "grad_norm": update.grad_norm,
            "learning_rate": rate,
            "skipped": update.skipped,
            "reference_seconds": update.reference_seconds,
        }
        return metrics, replace(batch, groups=[_rescored(g, update, step) for g in batch.groups])

    def save(self, folder: Path) -> None:
        self.learner.save_result(folder)
        add_older_terms(folder)
        self.collector.renderer.save_tokenizer(folder)

    def _penalties(self, groups: Sequence[Group]) -> tuple[list[list[float]], dict[str, Any]]:
        """What to take from each completion's reward, and the metrics of that."""
        config, figures = self.config, {}
        limit, buffer = config.max_completion_length, config.overlong_buffer
        penalties = [
            [overlong_penalty(len(each.ids), limit, buffer) for each in group.completions]
            for group in groups
        ]
        if buffer:
            figures["overlong_penalty"] = mean(value for group in penalties for value in group)
        if config.uses_reference and not config.kl_in_loss:
            gaps = self._gaps_to_reference(groups)
            figures["kl"] = mean(gap for group in gaps for each in group for gap in each)
            penalties = [
                [penalty + config.beta * sum(gap) for penalty, gap in zip(*pair, strict=True)]
                for pair in zip(penalties, gaps, strict=True)
            ]
        return penalties, figures

    def _gaps_to_reference(self, groups: Sequence[Group]) -> list[list[list[float]]]:
        """The old policy's log-probability less the reference's, for each token that trains.

        Both come from the same kind of pass. The sampler's values round differently, and in a
        group of equal rewards that rounding would be scaled up into the whole advantage.
        """

        def gaps(group: Group, each: Completion) -> list[float]:
            key = group.prompt_ids, each.ids
            old = policy[key] if each.is_on_policy(self.learner.version) else each.logprobs
            tokens = zip(old, reference[key], each.loss_mask, strict=True)
            return [own - other for own, other, live in tokens if live]

        targets = [
            TargetGroup(group.prompt_ids, tuple(Target(c.ids, (), ()) for c in group.completions))
            for group in groups
        ]
        policy = self.collector.backend.logprobs(targets)
        reference = self.learner.reference_logprobs(targets)
        return [[gaps(group, each) for each in group.completions] for group in groups]

    def _advantages(
        self, groups: Sequence[Group], scores: Scores, rewards: Sequence[Rewards]
    ) -> list[list[Advantage]]:
        config, renderer = self.config, self.collector.renderer
        whole = group_advantages(rewards, config.advantage_scaling, config.advantage_baseline)
        advantages: list[list[Advantage]] = [list(group) for group in whole]
        weights = {name: s.weights[name] for group in scores for s in group for name in s.steps}
        for name, weight in weights.items():
            steps = [[score.steps.get(name, ()) for score in group] for group in scores]
            for group, values, credits in zip(
                groups, advantages, step_advantages(steps, config), strict=True
            ):
                for index, (each, own) in enumerate(zip(group.completions, credits, strict=True)):
                    placed = tuple((renderer.tokens_up_to(each.ids, end), a) for end, a in own)
                    parts = per_token(each, values[index]), credit_to_go(placed, len(each.ids))
                    values[index] = tuple(a + weight * b for a, b in zip(*parts, strict=True))
        return advantages


def _rescored(group: Group, update: Update, version: int) -> Group:
    """With the learner's log-probabilities in place of the sampler's, where both had one policy.

    In bfloat16 the two differ by more than GSPO's whole clipping range.
    """

    def rescored(each: Completion) -> Completion:
        own = update.logprobs.get((group.prompt_ids, each.ids))
        if not (own and each.is_on_policy(version)):
            return each
        return replace(each, logprobs=own, policy_version=version)

    return replace(group, completions=tuple(map(rescored, group.completions)))


def _mismatch(batch: Batch, update: Update, version: int) -> dict[str, Any]:
    """How far a server's completions were from the policy, when it first learned from them."""
    served = [(g.prompt_ids, c) for g in batch.groups for c in g.completions if c.sampler_logprobs]
    if not served:
        return {}
    gaps = [
        abs(ours - theirs)
        for prompt, each in served
        if (own := update.logprobs.get((prompt, each.ids)))
        for ours, theirs in zip(own, each.sampler_logprobs or (), strict=True)
    ]
    return {
        "mismatch": mean(gaps),
        "mismatch_max": max(gaps, default=None),
        "staleness": version - min(each.policy_version for _, each in served),
    }


def _describe(groups: Sequence[Group], scores: Scores) -> dict[str, Any]:
    """The metrics of all that was sampled, before anything is dropped or penalised."""
    completions = [completion for group in groups for completion in group.completions]
    tokens = sum(len(completion.ids) for completion in completions)
    return {
        "reward": mean(score.reward for group in scores for score in group),
        "truncated": statistics.fmean(completion.truncated for completion in completions),
        "completion_tokens": tokens,
        "completion_length": tokens / len(completions),
        # The mean surprise of sampled tokens estimates the entropy, at no cost.
        "entropy": -sum(sum(completion.logprobs) for completion in completions) / tokens,
    }
