"""From scores to advantages: penalties, the group's baseline, scored steps and a teacher."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress

from groupwise.algorithm.advantages import group_advantages, judged, mean
from groupwise.algorithm.branches import completion_logprobs
from groupwise.algorithm.samples import per_token
from groupwise.algorithm.shaping import credit_to_go, overlong_penalty, step_advantages
from groupwise.backends.protocols import Backend, Model
from groupwise.config import ObjectiveOptions
from groupwise.errors import UsageError
from groupwise.rewards.metrics import reward_metrics
from groupwise.rewards.scores import Scores, has_zero_variance
from groupwise.rollout.rendering import Renderer
from groupwise.training.distillation import Distillation
from groupwise.training.metrics import PenaltyMetrics, Timer, batch_metrics
from groupwise.training.rollouts import Rollouts
from groupwise.training.state import Experience
from groupwise.types import Advantage, Completion, Group, Index

LogprobsByIndex = Mapping[Index, tuple[float, ...]]
Advantages = list[list[Advantage]]
"""For each group, each completion's."""
LogRatios = list[list[list[float]]]
"""log π_old - log π_ref, by group, by completion and by token that trains."""


class AdvantageEstimator:
    """It runs the reference and the teacher, where the objective calls for them."""

    def __init__(
        self,
        backend: Backend,
        renderer: Renderer,
        objective: ObjectiveOptions,
        max_completion_length: int,
        distillation: Distillation | None,
    ) -> None:
        self._backend, self._renderer, self._objective = backend, renderer, objective
        self._max_completion_length, self._distillation = max_completion_length, distillation

    def for_length(self, max_completion_length: int) -> "AdvantageEstimator":
        parts = self._backend, self._renderer, self._objective
        return AdvantageEstimator(*parts, max_completion_length, self._distillation)

    def estimate(
        self,
        rollouts: Rollouts,
        step: int,
        timer: Timer,
        first_logprobs: LogprobsByIndex | None = None,
    ) -> Experience:
        """Give each completion its advantage. `first_logprobs` are of any already learned from."""
        backend, objective, first_logprobs = self._backend, self._objective, first_logprobs or {}
        groups, scores = rollouts.groups, rollouts.scores
        is_dropped = [objective.dynamic_sampling and has_zero_variance(group) for group in scores]
        kept = {number: group for number, group in enumerate(groups) if not is_dropped[number]}
        kept_groups, kept_scores = list(kept.values()), [scores[number] for number in kept]

        ratios = None
        if backend.reference and not objective.kl_in_loss:
            with timer.phase("reference"):
                old = old_logprobs(kept, first_logprobs, step)
                ratios = _log_ratios(kept, old, backend.model, backend.reference)
        rewards, penalty_metrics = self._penalized_rewards(kept_groups, kept_scores, ratios)
        centred = group_advantages(
            rewards, objective.advantage_scaling, objective.advantage_baseline
        )
        advantages: Advantages = [list(group) for group in centred]
        self._add_step_credit(kept_groups, kept_scores, advantages)
        group_rewards = [mean(score.reward for score in group) for group in scores]
        if self._distillation:
            weight = self._distillation.weight
            with timer.phase("reference"):
                advantages, gaps = _with_teacher(kept_groups, advantages, self._distillation)
            penalty_metrics["teacher_kl"] = mean(gap for group in gaps for gap in group)
            for number, group in zip(kept, gaps, strict=True):
                group_rewards[number] = (group_rewards[number] or 0) - weight * (mean(group) or 0)

        by_number = dict(zip(kept, advantages, strict=True))
        metrics = batch_metrics(
            groups, reward_metrics(groups, scores, rollouts.context), penalty_metrics
        )
        return Experience(
            groups=list(groups),
            advantages=[by_number.get(n, [0.0] * len(g.completions)) for n, g in enumerate(groups)],
            dropped=[number for number in range(len(groups)) if number not in kept],
            metrics=metrics,
            cursor=rollouts.cursor.after_batch(metrics["accuracy"]),
            first_logprobs=first_logprobs,
            group_rewards=tuple(filter(math.isfinite, judged(group_rewards))),
        )

    def _penalized_rewards(
        self, groups: Sequence[Group], scores: Scores, ratios: LogRatios | None
    ) -> tuple[list[list[float | None]], PenaltyMetrics]:
        """Return each reward less its overlong penalty and, given `ratios`, less beta times its KL.

        A completion that no reward judged has None.
        """
        limit, buffer = self._max_completion_length, self._objective.overlong_buffer
        metrics = PenaltyMetrics()
        penalties = [
            [overlong_penalty(_used(completion), limit, buffer) for completion in g.completions]
            for g in groups
        ]
        if buffer:
            metrics["overlong_penalty"] = mean(penalty for group in penalties for penalty in group)
        if ratios is not None:
            metrics["kl"] = mean(ratio for group in ratios for tokens in group for ratio in tokens)
            beta = self._objective.beta
            penalties = [
                [penalty + beta * sum(tokens) for penalty, tokens in zip(*group, strict=True)]
                for group in zip(penalties, ratios, strict=True)
            ]
        rewards = [
            [
                None if score.reward is None else (score.outcome or 0.0) - penalty
                for score, penalty in zip(*group, strict=True)
            ]
            for group in zip(scores, penalties, strict=True)
        ]
        return rewards, metrics

    def _add_step_credit(
        self, groups: Sequence[Group], scores: Scores, advantages: Advantages
    ) -> None:
        """Add to each token the advantages of the scored steps that end with it or later."""
        weights = {name: s.weights[name] for group in scores for s in group for name in s.steps}
        for name, weight in weights.items():
            if any(completion.transcript for g in groups for completion in g.completions):
                raise UsageError(
                    f"{name} scores steps, but an episode takes one number. Return that."
                )
            scored = [[score.steps.get(name, ()) for score in group] for group in scores]
            credits = step_advantages(scored, self._objective)
            for group, values, group_credits in zip(groups, advantages, credits, strict=True):
                for index, completion in enumerate(group.completions):
                    in_tokens = tuple(
                        (self._renderer.tokens_up_to(completion.ids, end, group.prompt_ids), credit)
                        for end, credit in group_credits[index]
                    )
                    so_far = per_token(completion, values[index])
                    to_go = credit_to_go(in_tokens, len(completion.ids))
                    values[index] = tuple(
                        a + weight * b for a, b in zip(so_far, to_go, strict=True)
                    )


def _used(completion: Completion) -> int:
    """Return how much of `max_completion_length` a reply or an episode took."""
    return completion.transcript.tokens if completion.transcript else len(completion.ids)


def old_logprobs(
    groups: Mapping[int, Group], first_logprobs: LogprobsByIndex, step: int
) -> dict[Index, tuple[float, ...]]:
    """Return log π_old for each completion whose π_old is not the policy as it now stands.

    The learner's own values go before the sampler's: in bfloat16 the two differ by more than
    GSPO's whole clipping range.
    """
    stale = {
        (number, index): completion.logprobs
        for number, group in groups.items()
        for index, completion in enumerate(group.completions)
        if not completion.is_on_policy(step)
    }
    return stale | dict(first_logprobs)


def _log_ratios(
    groups: Mapping[int, Group], old: LogprobsByIndex, policy: Model, reference: Model
) -> LogRatios:
    """The policy is run again, so that both sides of a ratio come from the same kind of pass.

    The sampler's values round differently, and in a group of equal rewards that rounding would be
    scaled up into the whole advantage.
    """
    both = [completion_logprobs(m.logprobs, list(groups.values())) for m in (policy, reference)]
    ratios: LogRatios = []
    for number, current, referred in zip(groups, *both, strict=True):
        ratios.append([])
        for index, completion in enumerate(groups[number].completions):
            ours = old.get((number, index), current[index])
            terms = zip(ours, referred[index], completion.loss_mask, strict=True)
            ratios[-1].append([a - b for a, b, trains in terms if trains])
    return ratios


def _with_teacher(
    groups: Sequence[Group], advantages: Advantages, distillation: Distillation
) -> tuple[Advantages, list[list[float]]]:
    """On-policy distillation: add its weight times log π_teacher - log π to each token's advantage.

    Also returns the opposite for each group's tokens, whose mean estimates the KL to the teacher.
    """
    taught: Advantages = []
    gaps: list[list[float]] = []
    weight, log_ratios = distillation.weight, distillation.log_ratios(groups)
    for group, values, group_gains in zip(groups, advantages, log_ratios, strict=True):
        taught.append([])
        gaps.append([])
        for completion, value, gains in zip(group.completions, values, group_gains, strict=True):
            pairs = zip(per_token(completion, value), gains, strict=True)
            taught[-1].append(tuple(advantage + weight * gain for advantage, gain in pairs))
            gaps[-1] += (-gain for gain in compress(gains, completion.loss_mask))
    return taught, gaps
