"""Turn a step's scored groups into per-token weights, so that a back end has only to sum.

The denominators are taken over the whole step before anything is dropped. That is why neither
micro-batches nor skipped groups can change the gradient.
"""

from collections.abc import Sequence

from groupwise.config import ObjectiveOptions
from groupwise.types import Advantage, Completion, Group, Target, TargetGroup


def build_targets(
    groups: Sequence[Group],
    advantages: Sequence[Sequence[Advantage]],
    options: ObjectiveOptions,
    max_completion_length: int,
    policy_version: int,
) -> list[TargetGroup]:
    """The completions that have a gradient, with their weights in the step's loss."""

    def live_tokens(completion: Completion) -> int:
        return 0 if options.mask_truncated and completion.truncated else sum(completion.loss_mask)

    counts = [live_tokens(completion) for group in groups for completion in group.completions]
    step_tokens = sum(counts)

    def target(completion: Completion, advantage: Advantage) -> Target:
        denominator = {
            "token": step_tokens,
            "sequence": len(counts) * live_tokens(completion),
            "constant": len(counts) * max_completion_length,
            "sum": len(counts),
        }[options.loss_normalization]
        return Target(
            ids=completion.ids,
            advantages=per_token(completion, advantage),
            weights=tuple(live / denominator for live in completion.loss_mask),
            old_logprobs=None if completion.is_on_policy(policy_version) else completion.logprobs,
            sampler_logprobs=completion.sampler_logprobs,
        )

    def has_gradient(completion: Completion, advantage: Advantage) -> bool:
        regularized = options.kl_in_loss or options.entropy_bonus
        return bool(
            live_tokens(completion) and (regularized or any(per_token(completion, advantage)))
        )

    kept = []
    for group, values in zip(groups, advantages, strict=True):
        targets = tuple(
            target(completion, advantage)
            for completion, advantage in zip(group.completions, values, strict=True)
            if has_gradient(completion, advantage)
        )
        if targets:
            kept.append(TargetGroup(group.prompt_ids, targets))
    return kept


def per_token(completion: Completion, advantage: Advantage) -> tuple[float, ...]:
    return advantage if isinstance(advantage, tuple) else (advantage,) * len(completion.ids)
