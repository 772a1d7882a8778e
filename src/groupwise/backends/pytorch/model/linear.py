"""The leaner forwards that the fast path gives a model's modules."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.linear import DecodeLinear
from groupwise.backends.pytorch.kernels.matmul import torch_matmul
from groupwise.backends.pytorch.model.experts import expert_forwards
from groupwise.backends.pytorch.model.fused_blocks import block_forwards
from groupwise.backends.pytorch.model.fused_modules import fused_forwards, is_silu
from groupwise.backends.pytorch.model.lora import Layer, find_layers
from groupwise.backends.pytorch.model.multimodal import text_modules
from groupwise.backends.pytorch.model.policy import Forwards, Policy, overriding
from groupwise.backends.pytorch.model.storage import is_compact, stored_weight

DECODE_ROWS = 64
"""Past this many rows it pays to pack the weights, as the general product does."""


def _is_gated(mlp: Any, layers: Mapping[nn.Module, Layer], dtype: torch.dtype) -> bool:
    """Whether the module computes down(act(gate(x)) * up(x)) and no more."""
    parts = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    if not all(isinstance(part, nn.Module) and part in layers for part in parts):
        return False
    activation = getattr(mlp, "act_fn", None)
    if activation is None or (isinstance(activation, nn.Module) and list(activation.parameters())):
        return False
    weight = layers[mlp.gate_proj].weight
    x = torch.linspace(-50, 50, weight.shape[1]).to(weight.device, dtype)[None, None]
    with torch.no_grad(), suppress(TypeError, RuntimeError):  # It may want other arguments.
        return torch.equal(mlp(x), mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)))
    return False


class _GatedForward:
    """Keeps two of the MLP's four wide activations. The others cost little to compute again."""

    def __init__(self, mlp: Any, layers: Mapping[nn.Module, Layer], kernels: Kernels) -> None:
        self._mlp, self._down = mlp, layers[mlp.down_proj]
        self._swiglu = kernels.swiglu if is_silu(mlp.act_fn) else None

    def __call__(self, x: Tensor) -> Any:
        gate, up = self._mlp.gate_proj(x), self._mlp.up_proj(x)
        if self._down.up is None or not torch.is_grad_enabled():
            return self._mlp.down_proj(self._gated(gate, up))
        return self._down.forward(gate, up, combine=self._gated)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._swiglu(gate, up) if self._swiglu else self._mlp.act_fn(gate) * up


class Linears:
    """The forwards that the policy and the reference give the model's layers."""

    def __init__(self, policy: Policy) -> None:
        self._policy, kernels = policy, policy.kernels
        text, found = text_modules(policy.causal_lm), find_layers(policy.causal_lm, kernels.matmul)
        self.layers = {module: layer for module, layer in found.items() if module in text}
        self.adapted = {m: layer for m, layer in self.layers.items() if layer.up is not None}
        self.products: Forwards = {
            **{
                module: layer.base_forward
                for module, layer in self.layers.items()
                if kernels.matmul is not torch_matmul and "forward" not in vars(module)
            },
            **{module: layer.forward for module, layer in self.adapted.items()},
            **expert_forwards(policy.causal_lm),
            **{
                module: partial(_embed, stored_weight(module))
                for module in policy.causal_lm.modules()
                if isinstance(module, nn.Embedding) and is_compact(module)
            },
        }
        """For the layers that hold matrices, and no others."""
        with overriding(self.products):
            modules = nn.ModuleList(policy.blocks).modules()
            gated = [mlp for mlp in modules if _is_gated(mlp, self.layers, policy.dtype)]
        self.learning: Forwards = {
            **self.products,
            **{mlp: _GatedForward(mlp, self.layers, kernels) for mlp in gated},
            **fused_forwards(policy),
        }
        # A new adapter starts at zero, so its reference need not compute the update at all.
        self.reference: Forwards = {
            module: layer.base_forward
            for module, layer in self.adapted.items()
            if layer.up is not None and not layer.up.any() and layer.magnitude is None
        }

    def decoding(self) -> Forwards:
        """For sampling from the weights where they lie, for as long as none of them changes."""
        general, prepare = {**self.products, **self._settled()}, self._policy.kernels.decode_linear
        narrow = {
            module: prepare(layer.for_decoding())
            for module, layer in self.layers.items()
            if prepare and module in general and layer.weight.is_contiguous()
        }
        return {
            **general,
            **{module: partial(_by_rows, narrow[module], general[module]) for module in narrow},
            **block_forwards(self._policy, narrow),
        }

    def _settled(self) -> Forwards:
        """DoRA's norms are taken once, not at each token."""
        return {
            module: partial(layer.forward, stretch=layer.stretch())
            for module, layer in self.adapted.items()
            if layer.magnitude is not None
        }


def _embed(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table).float()


def _by_rows(few: DecodeLinear, many: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return few(x) if x.numel() <= DECODE_ROWS * few.inputs else many(x)
