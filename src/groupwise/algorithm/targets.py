"""Turn a step's scored groups into per-token weights, so that a back end has only to sum.

The denominators are taken over the whole step before anything is dropped. That is why neither
micro-batches nor skipped groups can change the gradient.
"""

from collections.abc import Sequence

from groupwise.config import ObjectiveOptions
from groupwise.records import Completion, Group, Target, TargetGroup


def build_targets(
    groups: Sequence[Group],
    advantages: Sequence[Sequence[float]],
    options: ObjectiveOptions,
    max_completion_length: int,
    policy_version: int,
) -> list[TargetGroup]:
    """The completions that have a gradient, with their weights in the step's loss."""

    def live_tokens(completion: Completion) -> int:
        return 0 if options.mask_truncated and completion.truncated else sum(completion.loss_mask)

    counts = [live_tokens(completion) for group in groups for completion in group.completions]
    step_tokens = sum(counts)

    def target(completion: Completion, advantage: float) -> Target:
        denominator = {
            "token": step_tokens,
            "sequence": len(counts) * live_tokens(completion),
            "constant": len(counts) * max_completion_length,
        }[options.loss_normalization]
        on_policy = completion.policy_version == policy_version
        return Target(
            ids=completion.ids,
            advantages=(advantage,) * len(completion.ids),
            weights=tuple(live / denominator for live in completion.loss_mask),
            old_logprobs=None if on_policy else completion.logprobs,
        )

    kept = []
    for group, values in zip(groups, advantages, strict=True):
        targets = tuple(
            target(completion, advantage)
            for completion, advantage in zip(group.completions, values, strict=True)
            if live_tokens(completion) and (advantage or options.beta)
        )
        if targets:
            kept.append(TargetGroup(group.prompt_ids, targets))
    return kept
