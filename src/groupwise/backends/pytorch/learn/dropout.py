"""LoRA dropout, with one mask for each layer and step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from groupwise.backends.common.learning import dropout_mask
from groupwise.backends.pytorch.model.policy import Policy


@contextmanager
def adapter_dropout(policy: Policy, rate: float, seed: int, step: int) -> Iterator[None]:
    """Drop some of each adapter's inputs, from the passes inside and from their gradients."""
    downs = {name: p for name, p in policy.trainable.items() if rate and ".lora_A." in name}
    masks = {
        name: policy.tensor(dropout_mask(name, down.shape[1], rate, seed, step), torch.float32)
        for name, down in downs.items()
    }
    with policy.holding({name: down.detach() * masks[name] for name, down in downs.items()}):
        yield
    for name, down in downs.items():
        assert down.grad is not None
        down.grad.mul_(masks[name])
