"""A decoding step of the gated delta rule, on the kernel in delta.c."""

import torch
from torch import Tensor

from groupwise.backends.pytorch.kernels.library import call, dense


def delta_step(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """Changes states [rows, heads, key dim, value dim] in place."""
    rows, heads, key_dim, value_dim = states.shape
    assert dense(states) is states
    assert query.shape == key.shape == (rows, heads, key_dim)
    assert (value.shape, decay.shape, beta.shape) == (
        (rows, heads, value_dim),
        *[(rows, heads)] * 2,
    )
    out, inputs = torch.empty(value.shape), map(dense, (query, key, value, decay, beta))
    call("delta_step", out, states, *inputs, rows * heads, key_dim, value_dim)
    return out
