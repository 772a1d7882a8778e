"""The table's defaults, in PyTorch's own operators. They run on every device."""

import torch
from torch import Tensor


def torch_matmul(a: Tensor, b: Tensor, out: Tensor | None = None, *, add: bool = False) -> Tensor:
    if out is None or not a.dtype == b.dtype == out.dtype:
        return deliver(a.to(b.dtype) @ b, a, out, add)
    return out.addmm_(a, b) if add else torch.mm(a, b, out=out)


def deliver(product: Tensor, a: Tensor, out: Tensor | None, add: bool) -> Tensor:
    """Hand over a product that was computed elsewhere, as a `Matmul` of `a` has to."""
    if out is None:
        return product.to(a.dtype)
    return out.add_(product) if add else out.copy_(product)


def softmax_slice(logits: Tensor, highest: Tensor, total: Tensor, temperature: float) -> Tensor:
    """Take logits [rows, slice] into an online softmax, and return the decay [rows, 1].

    All three tensors change in place. `highest` [rows, 1] is the highest logit so far. The logits
    become weights, relative to that, and `total` [rows, 1] is the sum of all weights so far. The
    decay brings the weights of earlier slices to the new scale.
    """
    previous = highest.clone()
    torch.maximum(previous, logits.amax(1, keepdim=True), out=highest)
    decay = ((previous - highest) / temperature).exp()
    logits.sub_(highest)
    (logits if temperature == 1 else logits.div_(temperature)).exp_()
    total.mul_(decay).add_(logits.sum(1, keepdim=True))
    return decay


def delta_step(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """Decay states [rows, heads, key dim, value dim], move what they hold under `key` toward
    `value` by `beta`, and return what they then hold under `query`.
    """
    states.mul_(decay[..., None, None])
    change = (value[:, :, None] - key[:, :, None] @ states) * beta[..., None, None]
    return (query[:, :, None] @ states.addcmul_(key[..., None], change))[:, :, 0]
