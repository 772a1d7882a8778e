"""Watch a model's passes, or break them."""

from collections import Counter

import torch


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def count_tokens(backend, part):
    """How many tokens pass through `part` of each block, from now on."""
    counts = Counter()
    for index, block in enumerate(backend.model.policy.blocks):
        block.get_submodule(part).register_forward_hook(
            lambda _, inputs, __, index=index: counts.update({index: inputs[0].shape[1]})
        )
    return counts


def run_out_of_memory(module, on_call):
    calls = []

    def hook(*_):
        calls.append(1)
        if len(calls) == on_call:
            torch.empty(2**50)

    module.register_forward_hook(hook)
