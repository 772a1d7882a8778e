"""The leaner forwards that the fast path gives a model's modules."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from groupwise.backends.pytorch.lora import Layer, find_layers
from groupwise.backends.pytorch.native.modules import is_silu, native_forwards
from groupwise.backends.pytorch.native.operators import SwiGlu
from groupwise.backends.pytorch.policy import Forwards, Policy


def _is_gated(mlp: Any, layers: Mapping[nn.Module, Layer]) -> bool:
    """Whether the module computes down(act(gate(x)) * up(x)) and no more."""
    parts = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    if not all(isinstance(part, nn.Module) and part in layers for part in parts):
        return False
    activation = getattr(mlp, "act_fn", None)
    if activation is None or (isinstance(activation, nn.Module) and list(activation.parameters())):
        return False
    weight = layers[mlp.gate_proj].weight
    x = torch.linspace(-50, 50, weight.shape[1]).to(weight)[None, None]
    with torch.no_grad(), suppress(TypeError, RuntimeError):  # It may want other arguments.
        return torch.equal(mlp(x), mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)))
    return False


class _GatedForward:
    """Keeps two of the MLP's four wide activations. The others cost little to compute again."""

    def __init__(self, mlp: Any, layers: Mapping[nn.Module, Layer], native: bool) -> None:
        self._mlp, self._down = mlp, layers[mlp.down_proj]
        self._native = native and is_silu(mlp.act_fn)

    def __call__(self, x: Tensor) -> Any:
        gate, up = self._mlp.gate_proj(x), self._mlp.up_proj(x)
        if self._down.up is None or not torch.is_grad_enabled():
            return self._mlp.down_proj(self._gated(gate, up))
        return self._down.forward(gate, up, combine=self._gated)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return SwiGlu.run(gate, up) if self._native else self._mlp.act_fn(gate) * up


class Linears:
    """The forwards that the policy and the reference give the blocks' layers."""

    def __init__(self, policy: Policy) -> None:
        blocks, native = nn.ModuleList(policy.blocks), policy.native
        self.layers = find_layers(blocks)
        self.adapted = {m: layer for m, layer in self.layers.items() if layer.up is not None}
        self.learning: Forwards = {
            **{module: layer.forward for module, layer in self.adapted.items()},
            **{
                mlp: _GatedForward(mlp, self.layers, native)
                for mlp in blocks.modules()
                if _is_gated(mlp, self.layers)
            },
            **(native_forwards(policy) if native else {}),
        }
        # A new adapter starts at zero, so its reference need not compute the update at all.
        self.reference: Forwards = {
            module: layer.base.forward
            for module, layer in self.adapted.items()
            if layer.up is not None and not layer.up.any() and layer.magnitude is None
        }

    def settled(self) -> Forwards:
        """For as long as no weight changes: DoRA's norms are taken once, not at each token."""
        return {
            module: partial(layer.forward, stretch=layer.stretch())
            for module, layer in self.adapted.items()
            if layer.magnitude is not None
        }
