"""LoRA dropout, with one mask for each layer and step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from groupwise.backends.common.learning import dropout_masks
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.config import Config


@contextmanager
def adapter_dropout(policy: Policy, config: Config, step: int) -> Iterator[None]:
    """Drop some of each adapter's inputs, from the passes inside and from their gradients."""
    drawn = dropout_masks(policy.trainable, config, step)
    masks = {name: policy.tensor(mask, torch.float32) for name, mask in drawn.items()}
    downs = {name: policy.trainable[name] for name in masks}
    with policy.holding({name: down.detach() * masks[name] for name, down in downs.items()}):
        yield
    for name, down in downs.items():
        assert down.grad is not None
        down.grad.mul_(masks[name])
