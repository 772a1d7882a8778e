"""The blocks' linear layers, and leaner forwards for their LoRA updates."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from groupwise.backends.pytorch.policy import Forwards, Policy


@dataclass(frozen=True)
class Layer:
    """A linear layer, with the factors of its LoRA update if it has one."""

    base: nn.Linear | Conv1D
    down: Tensor | None = None
    """[rank, in]"""
    up: Tensor | None = None
    """[out, rank]"""
    scale: float = 0.0

    @property
    def weight(self) -> Tensor:
        """[out, in]"""
        return self.base.weight.T if isinstance(self.base, Conv1D) else self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        """As PEFT computes it, but adding the update in place and in the input's type."""
        return self.expand(x, self.project(x))

    def project(self, x: Tensor) -> Tensor:
        """[rows, rank]. Only this keeps `x` for the backward pass, since the base is frozen."""
        assert self.down is not None
        return F.linear(x.reshape(-1, x.shape[-1]), self.down.to(x.dtype))

    def expand(self, x: Tensor, projected: Tensor) -> Tensor:
        assert self.up is not None
        out = F.linear(x.reshape(-1, x.shape[-1]), self.weight, self.base.bias)
        out.addmm_(projected, self.up.to(x.dtype).T, alpha=self.scale)
        return out.view(*x.shape[:-1], -1)

    def merged(self) -> Tensor:
        """[out, in]: a new tensor where there is an update. The base is never written to."""
        if self.down is None or self.up is None:
            return self.weight
        return torch.addmm(self.weight, self.up, self.down, alpha=self.scale)


def find_layers(root: nn.Module) -> dict[nn.Module, Layer]:
    """The ordinary linear and LoRA layers under `root`. Other kinds keep their own forward."""
    if type(root) in (nn.Linear, Conv1D):
        return {root: Layer(root)}
    if not isinstance(root, lora.LoraLayer):
        return {m: layer for child in root.children() for m, layer in find_layers(child).items()}
    if (
        type(root) is not lora.Linear
        or type(root.base_layer) not in (nn.Linear, Conv1D)
        or root.lora_variant
        or root.merged
        or list(root.lora_A) != root.active_adapters[:1]
        or any(root.lora_bias.values())
    ):
        return {}
    (name,) = root.lora_A
    down, up = root.lora_A[name].weight, root.lora_B[name].weight
    return {root: Layer(root.base_layer, down, up, root.scaling[name])}


def _is_gated(mlp: Any, layers: Mapping[nn.Module, Layer]) -> bool:
    """Whether the module computes down(act(gate(x)) * up(x)) and no more, with LoRA on down."""
    parts = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    if not all(isinstance(part, nn.Module) and part in layers for part in parts):
        return False
    down = layers[mlp.down_proj]
    if down.up is None or not hasattr(mlp, "act_fn"):
        return False
    x = torch.linspace(-50, 50, layers[mlp.gate_proj].weight.shape[1]).to(down.weight)[None, None]
    with torch.no_grad(), suppress(TypeError, RuntimeError):  # It may want other arguments.
        return torch.equal(mlp(x), mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)))
    return False


def _gated_forward(mlp: Any, down: Layer, x: Tensor) -> Any:
    """Keep two of the MLP's four wide activations. The others cost little to compute again."""
    if not torch.is_grad_enabled():
        return type(mlp).forward(mlp, x)

    def combine(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        product = mlp.act_fn(gate) * up
        return product, down.project(product)

    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return down.expand(
        *checkpoint(combine, gate, up, use_reentrant=False, preserve_rng_state=False)
    )


class Linears:
    """The forwards that the policy and the reference give the blocks' layers."""

    def __init__(self, policy: Policy) -> None:
        blocks = nn.ModuleList(policy.blocks)
        self.layers = find_layers(blocks)
        self.adapted = {m: layer for m, layer in self.layers.items() if layer.up is not None}
        self.learning: Forwards = {
            **{module: layer.forward for module, layer in self.adapted.items()},
            **{
                mlp: partial(_gated_forward, mlp, self.layers[mlp.get_submodule("down_proj")])
                for mlp in blocks.modules()
                if _is_gated(mlp, self.layers)
            },
        }
        # A new adapter starts at zero, so its reference need not compute the update at all.
        self.reference: Forwards = {
            module: layer.base.forward
            for module, layer in self.adapted.items()
            if layer.up is not None and not layer.up.any()
        }
