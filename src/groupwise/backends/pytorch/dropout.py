"""LoRA dropout, with one mask for each layer and step.

A mask for each token would give a shared prompt other keys in every completion, and make the
gradient depend on the micro-batches.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from groupwise.backends.pytorch.policy import Policy


@contextmanager
def adapter_dropout(policy: Policy, rate: float, seed: int) -> Iterator[None]:
    """Drop some of each adapter's inputs, from the passes inside and from their gradients."""
    rng = np.random.default_rng((seed, policy.version))
    downs = {name: p for name, p in policy.trainable.items() if rate and ".lora_A." in name}
    masks = {
        name: policy.tensor(rng.random(down.shape[1]) >= rate, torch.float32) / (1 - rate)
        for name, down in downs.items()
    }
    with policy.holding({name: down.detach() * masks[name] for name, down in downs.items()}):
        yield
    for name, down in downs.items():
        assert down.grad is not None
        down.grad.mul_(masks[name])
