"""The output head where it trains, or where entropies are needed.

Neither gradient is one vector per token, as a frozen head's log-probability is. So the backward
pass computes each slice of logits again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from groupwise.backends.pytorch.model.head import Head


def logprobs_and_entropies(
    head: Head, hidden: Tensor, targets: Tensor, temperature: float, chunk: int
) -> tuple[Tensor, Tensor]:
    """[tokens] each, differentiable in `hidden` [tokens, hidden] and in the head's weights."""
    both: tuple[Tensor, Tensor] = _Recomputed.apply(
        hidden, head.weight, head.linear.bias, head, targets[:, None], temperature, chunk
    )
    return both


class _Recomputed(Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        temperature: float,
        chunk: int,
    ) -> tuple[Tensor, Tensor]:
        picked = torch.zeros_like(targets, dtype=torch.float32)
        normalizer, mean = torch.full_like(picked, -torch.inf), torch.zeros_like(picked)
        for part, logits in head.slices(hidden, chunk):
            logits.div_(temperature)
            place = (targets - part.start).clamp(0, logits.shape[1] - 1)
            picked = torch.where(targets >= part.start, logits.gather(1, place), picked)
            previous, normalizer = normalizer, normalizer.logaddexp(logits.logsumexp(1, True))
            weighted = (logits - normalizer).exp_().mul_(logits).sum(1, keepdim=True)
            mean = mean * (previous - normalizer).exp() + weighted
        ctx.save_for_backward(hidden, weight, targets, normalizer, mean)
        ctx.head, ctx.temperature, ctx.chunk = head, temperature, chunk
        return (picked - normalizer)[:, 0], (normalizer - mean)[:, 0]

    @staticmethod
    def backward(ctx: Any, to_logprobs: Tensor, to_entropies: Tensor) -> tuple[Tensor | None, ...]:
        """With p = softmax(z): d log p[t] = onehot(t) - p, and d entropy = -p (z - mean of z)."""
        hidden, weight, targets, normalizer, mean = ctx.saved_tensors
        head, to_logprobs, to_entropies = ctx.head, to_logprobs[:, None], to_entropies[:, None]
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        to_bias = hidden.new_empty(len(weight)) if ctx.needs_input_grad[2] else None

        for part, logits in head.slices(hidden, ctx.chunk):
            slope = head.damping(logits) * (head.scale / ctx.temperature)
            logits.div_(ctx.temperature)
            pull = (mean - logits).mul_(to_entropies).sub_(to_logprobs)
            to_logits = logits.sub_(normalizer).exp_().mul_(pull)
            place = (targets - part.start).clamp(0, logits.shape[1] - 1)
            to_logits.scatter_add_(1, place, to_logprobs * (place + part.start == targets))
            to_raw = to_logits.mul_(slope).to(hidden.dtype)
            head.matmul(to_raw, weight[part], to_hidden, add=True)
            if to_weight is not None:
                head.matmul(to_raw.T, hidden, to_weight[part])
            if to_bias is not None:
                to_bias[part] = to_raw.sum(0)
        return to_hidden.to(hidden.dtype), to_weight, to_bias, None, None, None, None
