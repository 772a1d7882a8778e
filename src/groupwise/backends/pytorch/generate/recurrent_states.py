"""Recurrent layers' states in decoding. A prompt's is computed once, and copied to its rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from groupwise.backends.pytorch.model.attention import Layout, Variant
from groupwise.backends.pytorch.model.mixers import DeltaInputs, DeltaRule
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.backends.pytorch.model.states import Recurrent

Snapshot = Mapping[Recurrent, Tensor]
"""Every recurrent state of one sequence."""


class RowStates:
    """Preallocated, each [rows, ...], and only ever changed in place."""

    def __init__(self, policy: Policy, width: int) -> None:
        self._step = policy.kernels.delta_step or delta_step
        self._stores = {
            name: blank.new_zeros(width, *blank.shape, device=policy.device)
            for name, blank in policy.states.recurrent.items()
        }

    def put(self, row: int, snapshot: Snapshot) -> None:
        for name, state in snapshot.items():
            self._stores[name][row] = state.detach()

    def take(self, row: int) -> Snapshot:
        return {name: store[row].clone() for name, store in self._stores.items()}

    def move(self, source: int, gap: int) -> None:
        for store in self._stores.values():
            store[gap] = store[source]

    def convolve(self, name: Recurrent, x: Tensor, taps: Tensor) -> Tensor:
        held = self._stores[name][: len(x)]
        window = torch.cat([held, x[:, None]], 1)
        held.copy_(window[:, 1:])
        return (window.float() * taps).sum(1).to(x.dtype)

    def recur(self, name: Recurrent, inputs: DeltaInputs) -> Tensor:
        query, key, value, log_decay, beta = inputs.normalized()
        out = self._step(self._stores[name][: len(value)], query, key, value, log_decay.exp(), beta)
        return out.to(inputs.value.dtype)


def delta_step(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """Decay states [rows, heads, key dim, value dim], move what they hold under `key` toward
    `value` by `beta`, and return what they then hold under `query`.
    """
    states.mul_(decay[..., None, None])
    change = (value[:, :, None] - key[:, :, None] @ states) * beta[..., None, None]
    return (query[:, :, None] @ states.addcmul_(key[..., None], change))[:, :, 0]


@dataclass(frozen=True)
class HybridLayout:
    """One new token for each row, where the layers do not all keep the same."""

    attention: Mapping[int, tuple[Layout, int]]
    """For each layer that attends: the layout of its kind of cache, and its number in that."""
    states: RowStates
    duplicates: tuple[Tensor, Tensor] | None
    """The leaders, which alone the model computes, and each row's leader."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant
    ) -> Tensor:
        layout, number = self.attention[layer]
        return layout.attend(number, query, key, value, variant)

    def convolve(self, name: Recurrent, x: Tensor, taps: Tensor) -> Tensor:
        return self._leaders(self.states.convolve(name, self._all_rows(x), taps))

    def recur(self, name: Recurrent, inputs: DeltaInputs, rule: DeltaRule) -> Tensor:
        return self._leaders(self.states.recur(name, DeltaInputs(*map(self._all_rows, inputs))))

    def _all_rows(self, x: Tensor) -> Tensor:
        return x[self.duplicates[1]] if self.duplicates else x

    def _leaders(self, x: Tensor) -> Tensor:
        return x[self.duplicates[0]] if self.duplicates else x
