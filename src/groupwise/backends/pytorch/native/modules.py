"""Forwards on the kernels, for the norms and the attention of Llama and its close relatives.

They go by the class's name, since a look-alike may differ in ways that a few tokens do not show.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from groupwise.backends.pytorch.attention import Layout, Variant
from groupwise.backends.pytorch.native.operators import RmsNorm, Rotate
from groupwise.backends.pytorch.policy import Forwards, Policy

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


def is_standard(module: nn.Module, kind: str) -> bool:
    """Whether this is transformers' own class of that kind, in one of the families."""
    family = type(module).__name__.removesuffix(kind)
    return family in FAMILIES and type(module).__module__.startswith("transformers.")


def is_silu(activation: Any) -> bool:
    return type(activation) in (nn.SiLU, SiLUActivation)


def variant_of(attention: Any) -> Variant:
    owner = attention.config if type(attention).__name__ == "MistralAttention" else attention
    return Variant(attention.scaling, getattr(owner, "sliding_window", None), None, None)


def native_forwards(policy: Policy) -> Forwards:
    modules = [] if policy.patched else list(policy.causal_lm.modules())
    norms = [m for m in modules if is_standard(m, "RMSNorm") and not m.weight.requires_grad]
    return {
        **{module: partial(_norm, module) for module in norms},
        **{module: _Attention(module) for module in modules if is_standard(module, "Attention")},
    }


def _norm(module: Any, x: Tensor) -> Tensor:
    return RmsNorm.run(x, module.weight, module.variance_epsilon)


class _Attention:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._norms = getattr(module, "q_norm", None), getattr(module, "k_norm", None)
        self._variant = variant_of(module)

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        *,
        groupwise_layout: Layout,
        **_: Any,
    ) -> tuple[Tensor, None]:
        module, x = self._module, hidden_states
        by_head = (1, x.shape[1], -1, module.head_dim)

        def placed(projected: Tensor, norm: Any) -> Tensor:
            if norm is not None:
                projected = norm(projected.view(by_head)).flatten(2)
            return Rotate.run(projected, *position_embeddings, 1.0)

        query, key = map(placed, (module.q_proj(x), module.k_proj(x)), self._norms)
        query, key, value = (
            y.view(by_head).transpose(1, 2) for y in (query, key, module.v_proj(x))
        )
        out = groupwise_layout.attend(module.layer_idx, query, key, value, self._variant)
        return module.o_proj(out.flatten(2)), None
