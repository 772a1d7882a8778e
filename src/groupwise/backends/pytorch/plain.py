"""The plain path: the model's own forward pass and `generate`, for any causal model.

It serves the models that the fast path cannot, and it is what the fast path is checked against.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from groupwise.backends.common.learner import Outputs
from groupwise.backends.common.packing import batches
from groupwise.backends.common.planner import LearningPlan, SamplingPlan
from groupwise.backends.pytorch.kernels.sampling import Methods, choose_tokens, settings_of
from groupwise.backends.pytorch.learn.scorer import Consumer, ExtraOutputs, ReferenceClock
from groupwise.backends.pytorch.model.head import BANNED_LOGIT
from groupwise.backends.pytorch.model.masks import MaskTable
from groupwise.backends.pytorch.model.policy import Policy, overriding
from groupwise.backends.sampler import Request
from groupwise.types import FORCED, Progress, TokenGroup, TokenMask


@dataclass(frozen=True)
class PlainScorer:
    policy: Policy
    temperature: float
    wanted: ExtraOutputs

    def score(self, groups: Sequence[TokenGroup], plan: LearningPlan, consume: Consumer) -> float:
        clock = ReferenceClock(self.policy)
        with overriding(self.policy.checkpointed_blocks() if plan.checkpointing else {}):
            for number, (prompt, completions, masks, _) in enumerate(groups):
                rows = max(1, plan.micro_batch_tokens // (len(prompt) + max(map(len, completions))))
                for start in range(0, len(completions), rows):
                    cut, reference = slice(start, start + rows), None
                    part = TokenGroup(prompt, completions[cut], masks[cut])
                    if self.wanted.reference:
                        with clock.running():
                            reference = self._outputs(part).logprobs
                    indices = [(number, start + row) for row in range(len(part.completions))]
                    consume(indices, self._outputs(part)._replace(reference=reference))
        return clock.seconds

    def _outputs(self, group: TokenGroup) -> Outputs:
        """Return the outputs [tokens] of some completions, from one batch with the prompt repeated.

        Rows are padded on the right, where a causal model cannot see the padding.
        """
        prompt, completions, *_ = group
        model, longest = self.policy.causal_lm, max(map(len, completions))
        ids = self.policy.tensor(
            [prompt.ids + row + (0,) * (longest - len(row)) for row in completions]
        )
        trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        inputs = ids[:, :-1]
        logits = model(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            use_cache=False,
            **({"logits_to_keep": longest} if trims else {}),
        ).logits[:, -longest:]
        padded = [(*group.masks_of(i), *[None] * longest)[:longest] for i in range(len(ids))]
        masks = [mask for row in padded for mask in row]
        logprobs = (_masked(logits.float(), masks) / self.temperature).log_softmax(-1)
        is_forced = self.policy.tensor([mask == FORCED for mask in masks], torch.bool)

        def unpadded(rows: Tensor) -> Tensor:
            rows = rows.masked_fill(is_forced.view_as(rows), 0.0)
            return torch.cat([row[: len(c)] for row, c in zip(rows, completions, strict=True)])

        picked = unpadded(logprobs.gather(-1, ids[:, -longest:, None])[..., 0])
        if not self.wanted.entropies:
            return Outputs(picked)
        return Outputs(picked, unpadded(-(logprobs.exp() * logprobs).sum(-1)))


def _masked(logits: Tensor, masks: Sequence[TokenMask | None]) -> Tensor:
    """Return logits [..., vocabulary] in which only the tokens that each row allows are left."""
    if not any(masks):
        return logits
    table = MaskTable.of(masks, vocabulary := logits.shape[-1], logits.device)
    return logits.masked_fill(table.banned(0, vocabulary).view(logits.shape), BANNED_LOGIT)


@dataclass(frozen=True)
class PlainGenerator:
    policy: Policy

    def generate(self, requests: Sequence[Request], plan: SamplingPlan, progress: Progress) -> None:
        def length(request: Request) -> int:
            return len(request.context)

        # Only inputs of one length share a batch, since a recurrent layer would read padding.
        alike = [list(group) for _, group in groupby(sorted(requests, key=length), length)]
        for rows in (part for group in alike for part in batches(group, lambda _: 1, plan.width)):
            self._generate(rows, progress)

    def _generate(self, rows: Sequence[Request], progress: Progress) -> None:
        policy, model = self.policy, self.policy.causal_lm
        longest, params = max(row.room for row in rows), [row.params for row in rows]
        settings, methods = policy.tensor(settings_of(params), torch.float32), Methods.of(params)

        def choose(read: Tensor, logits: Tensor) -> Tensor:
            """Draw as the fast path does, and leave greedy `generate` no other choice."""
            draws = policy.tensor(np.concatenate([row.uniforms(1) for row in rows]), torch.float32)
            allowed = _masked(logits.float(), [row.mask for row in rows])
            tokens, logprobs = choose_tokens(allowed, draws, settings, methods)
            drawn = zip(rows, tokens.tolist(), logprobs.tolist(), strict=True)
            for number, (row, token, logprob) in enumerate(drawn):
                if (place := read.shape[1] - len(row.input)) < len(row.ids):
                    tokens[number] = row.ids[place]  # It was forced, and the model has to read it.
                else:
                    row.append(token, logprob)
            progress(0, 0.0)
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

        def finished(*_: Any, **__: Any) -> Tensor:
            return policy.tensor([row.done() for row in rows], torch.bool)

        ids = policy.tensor([row.context.ids for row in rows])
        # `generate` fills unset options from the model's own config: penalties, top-k and more.
        shipped, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                generation_config=GenerationConfig(max_new_tokens=longest, use_cache=True),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
        finally:
            model.generation_config = shipped
