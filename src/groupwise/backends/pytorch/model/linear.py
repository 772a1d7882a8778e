"""The leaner forwards that the fast path gives a model's modules."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.operators import torch_matmul
from groupwise.backends.pytorch.model.experts import expert_forwards
from groupwise.backends.pytorch.model.fused_blocks import block_forwards
from groupwise.backends.pytorch.model.fused_modules import fused_forwards, is_silu
from groupwise.backends.pytorch.model.lora import Layer, find_layers
from groupwise.backends.pytorch.model.multimodal import text_modules
from groupwise.backends.pytorch.model.policy import Forwards, Policy, overriding
from groupwise.backends.pytorch.model.storage import is_compact, stored_weight

DECODE_ROWS = 64
"""Past this many rows it pays to pack the weights, as the general product does."""
_MLP_PARTS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class _GatedForward:
    """A gated MLP that saves two of its four wide activations, and recomputes the others."""

    def __init__(
        self, parts: Sequence[nn.Module], activation: Any, down: Layer, kernels: Kernels
    ) -> None:
        (self._gate, self._up, self._down), self._down_layer = parts, down
        self._activation = activation
        self._swiglu = kernels.swiglu if is_silu(activation) else None

    @classmethod
    def of(
        cls, mlp: nn.Module, layers: Mapping[nn.Module, Layer], policy: Policy
    ) -> "_GatedForward | None":
        """Return the forward for a module that is exactly down(act(gate(x)) * up(x)), or None."""
        children = dict(mlp.named_children())
        names = next((naming for naming in _MLP_PARTS if children.keys() >= set(naming)), ())
        parts = [children[name] for name in names if children[name] in layers]
        if len(parts) < 3:
            return None
        (gate, up, down), activation = parts, getattr(mlp, "act_fn", nn.SiLU())
        if isinstance(activation, nn.Module) and list(activation.parameters()):
            return None
        weight = layers[gate].weight
        x = torch.linspace(-50, 50, weight.shape[1]).to(weight.device, policy.dtype)[None, None]
        with torch.no_grad(), suppress(TypeError, RuntimeError):  # It may want other arguments.
            if torch.equal(mlp(x), down(activation(gate(x)) * up(x))):
                return cls(parts, activation, layers[down], policy.kernels)
        return None

    def __call__(self, x: Tensor) -> Any:
        gate, up = self._gate(x), self._up(x)
        if self._down_layer.up is None or not torch.is_grad_enabled():
            return self._down(self._gated(gate, up))
        return self._down_layer.forward(gate, up, combine=self._gated)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._swiglu(gate, up) if self._swiglu else self._activation(gate) * up


class Linears:
    """The fast forwards of a model's layers: for learning, for the reference and for decoding."""

    def __init__(self, policy: Policy) -> None:
        self._policy, kernels = policy, policy.kernels
        text, all_layers = (
            text_modules(policy.causal_lm),
            find_layers(policy.causal_lm, kernels),
        )
        self.layers = {module: layer for module, layer in all_layers.items() if module in text}
        self.vision: Forwards = {
            module: layer.base_forward
            for module, layer in all_layers.items()
            if module not in text and layer.up is None and "forward" not in vars(module)
            if kernels.matmul is not torch_matmul
        }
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
        """Forwards for the layers that hold matrices: linear layers, experts and embeddings."""
        with overriding(self.products):
            modules = nn.ModuleList(policy.blocks).modules()
            gated = {mlp: _GatedForward.of(mlp, self.layers, policy) for mlp in modules}
        self.learning: Forwards = {
            **self.products,
            **{mlp: forward for mlp, forward in gated.items() if forward},
            **fused_forwards(policy),
        }
        # A new adapter starts at zero, so its reference need not compute the update at all.
        self.reference: Forwards = {
            module: layer.base_forward
            for module, layer in self.adapted.items()
            if layer.up is not None and not layer.up.any() and layer.magnitude is None
        }

    def decoding(self) -> Forwards:
        """Return forwards for sampling. They read the weights in place, until any changes."""
        general, prepare = (
            {**self.products, **self._dora_forwards()},
            self._policy.kernels.decode_linear,
        )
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

    def _dora_forwards(self) -> Forwards:
        """Return forwards for DoRA layers that take the weight's norms once, not at every token."""
        return {
            module: partial(layer.forward, stretch=layer.stretch())
            for module, layer in self.adapted.items()
            if layer.magnitude is not None
        }


def _embed(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table).float()


def _by_rows(
    few: Callable[[Tensor], Tensor], many: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    return few(x) if x.numel() <= DECODE_ROWS * x.shape[-1] else many(x)
