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
    """Return both as [tokens], differentiable in `hidden` [tokens, hidden] and in the head."""
    both: tuple[Tensor, Tensor] = _Recomputed.apply(
        hidden, head.weight, head.bias, head, targets[:, None], temperature, chunk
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
    def backward(
        ctx: Any, grad_logprobs: Tensor, grad_entropies: Tensor
    ) -> tuple[Tensor | None, ...]:
        """With p = softmax(z): d log p[t] = onehot(t) - p, and d entropy = -p (z - mean of z)."""
        hidden, weight, targets, normalizer, mean = ctx.saved_tensors
        head, grad_logprobs, grad_entropies = (
            ctx.head,
            grad_logprobs[:, None],
            grad_entropies[:, None],
        )
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = hidden.new_empty(len(weight)) if ctx.needs_input_grad[2] else None

        for part, logits in head.slices(hidden, ctx.chunk):
            slope = head.damping(logits) * (head.scale / ctx.temperature)
            logits.div_(ctx.temperature)
            pull = (mean - logits).mul_(grad_entropies).sub_(grad_logprobs)
            grad_logits = logits.sub_(normalizer).exp_().mul_(pull)
            place = (targets - part.start).clamp(0, logits.shape[1] - 1)
            grad_logits.scatter_add_(1, place, grad_logprobs * (place + part.start == targets))
            grad_raw = grad_logits.mul_(slope).to(hidden.dtype)
            head.matmul(grad_raw, weight[part], grad_hidden, add=True)
            if grad_weight is not None:
                head.matmul(grad_raw.T, hidden, grad_weight[part])
            if grad_bias is not None:
                grad_bias[part] = grad_raw.sum(0)
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None, None, None
