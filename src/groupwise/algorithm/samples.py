"""Turn a step's scored groups into per-token weights, so that a back end has only to sum.

The denominators are taken over the whole step before anything is dropped. That is why neither
micro-batches nor skipped groups can change the gradient.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields

from groupwise.algorithm.branches import Part, parts_by_prompt
from groupwise.config import ObjectiveOptions
from groupwise.types import Advantage, Completion, Group, Index, Sample, SampleGroup


def build_samples(
    groups: Mapping[int, Group],
    advantages: Sequence[Sequence[Advantage]],
    old_logprobs: Mapping[Index, tuple[float, ...]],
    options: ObjectiveOptions,
    max_completion_length: int,
) -> tuple[list[SampleGroup], list[Part]]:
    """Return the sequences that have a gradient, and the part of a completion that each one is.

    `groups` are the groups that count toward the step, by their number in `advantages`. A
    completion that has no entry in `old_logprobs` is on-policy.
    """
    completions = {
        (number, index): completion
        for number, group in groups.items()
        for index, completion in enumerate(group.completions)
    }
    trained_tokens = {
        place: 0 if options.mask_truncated and completion.truncated else sum(completion.loss_mask)
        for place, completion in completions.items()
    }
    step_tokens = sum(trained_tokens.values())
    is_regularized = options.kl_in_loss or options.entropy_bonus

    samples = {}
    for place, completion in completions.items():
        token_advantages = per_token(completion, advantages[place[0]][place[1]])
        if not (trained_tokens[place] and (is_regularized or any(token_advantages))):
            continue
        denominator = {
            "token": step_tokens,
            "sequence": len(completions) * trained_tokens[place],
            "constant": len(completions) * max_completion_length,
            "sum": len(completions),
        }[options.loss_normalization]
        weights = tuple(trains / denominator for trains in completion.loss_mask)
        samples[place] = Sample(
            ids=completion.ids,
            advantages=token_advantages,
            policy_weights=weights,
            kl_weights=weights,
            cross_entropy_weights=(0.0,) * len(weights),
            old_logprobs=old_logprobs.get(place),
            sampler_logprobs=completion.sampler_logprobs,
            masks=completion.masks,
        )
    by_prompt = parts_by_prompt(groups, samples)
    return [
        SampleGroup(prompt, tuple(_cut(samples[place], start, end) for place, start, end in parts))
        for prompt, parts in by_prompt
    ], [part for _, parts in by_prompt for part in parts]


def _cut(sample: Sample, start: int, end: int) -> Sample:
    """Return the sample's tokens `start:end`, with their values in every column."""
    columns = (getattr(sample, column.name) for column in fields(sample))
    return Sample(*(values and values[start:end] for values in columns))


def per_token(completion: Completion, advantage: Advantage) -> tuple[float, ...]:
    """Return an advantage for each of the completion's tokens, repeating a single one."""
    return advantage if isinstance(advantage, tuple) else (advantage,) * len(completion.ids)
