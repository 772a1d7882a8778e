"""Decode with block.c, in the models that it describes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from groupwise.backends.pytorch.native.decode import NativeDecodeLayout
from groupwise.backends.pytorch.native.library import Struct, call
from groupwise.backends.pytorch.native.modules import is_silu, is_standard, variant_of
from groupwise.backends.pytorch.native.operators import PackedLinear, dense
from groupwise.backends.pytorch.policy import Forwards, Policy

_LINEARS = [f"self_attn.{name}_proj" for name in "qkvo"]
_LINEARS += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
_PARTS = {
    "self_attn": "Attention",
    "mlp": "MLP",
    "input_layernorm": "RMSNorm",
    "post_attention_layernorm": "RMSNorm",
}


def block_forwards(policy: Policy, packed: Mapping[nn.Module, PackedLinear]) -> Forwards:
    blocks = [] if policy.patched else policy.blocks
    return {block: _Block(block, packed) for block in blocks if _is_plain(block, packed)}


def _is_plain(block: Any, packed: Mapping[nn.Module, PackedLinear]) -> bool:
    """Whether the block is as transformers built it. A hook inside it would never be called."""
    return (
        is_standard(block, "DecoderLayer")
        and "forward" not in vars(block)
        and all(is_standard(getattr(block, name), kind) for name, kind in _PARTS.items())
        and all(norm is None or is_standard(norm, "RMSNorm") for norm in _head_norms(block))
        and all(block.get_submodule(name) in packed for name in _LINEARS)
        and is_silu(block.mlp.act_fn)
        and not any(part._forward_hooks or part._forward_pre_hooks for part in block.modules())
    )


def _head_norms(block: Any) -> list[Any]:
    return [getattr(block.self_attn, name, None) for name in ("q_norm", "k_norm")]


class _Block:
    def __init__(self, block: Any, packed: Mapping[nn.Module, PackedLinear]) -> None:
        attention, variant = block.self_attn, variant_of(block.self_attn)
        linears = query, key, _, _, gate, _, _ = [packed[block.get_submodule(n)] for n in _LINEARS]
        norms = [block.input_layernorm, block.post_attention_layernorm, *_head_norms(block)]
        self._struct = Struct(
            *(linear.struct for linear in linears),
            *(None if norm is None else dense(norm.weight) for norm in norms),
            *(attention.layer_idx, attention.head_dim, variant.window or 0),
        )
        self._numbers = block.input_layernorm.variance_epsilon, variant.scale
        self._scratch = query.inputs + 2 * max(query.outputs + key.outputs, gate.outputs)
        self._prefill = block.forward

    def __call__(self, hidden: Tensor, **keywords: Any) -> Any:
        layout = keywords["groupwise_layout"]
        if not isinstance(layout, NativeDecodeLayout):
            return self._prefill(hidden, **keywords)
        assert hidden.shape[1] == layout.distinct
        hidden, scratch = dense(hidden), hidden.new_empty(layout.distinct, self._scratch)
        cos, sin = map(dense, keywords["position_embeddings"])
        call("decode_block", hidden, scratch, cos, sin, self._struct, layout.step, *self._numbers)
        return hidden
