"""How transformers' Llama, Qwen2 and Qwen3 are spelled in GGUF, for writing and for reading."""

from typing import Any

import gguf
import numpy as np

from groupwise.backends.common.tensor_files import Array
from groupwise.errors import UsageError

ARCHITECTURES = ("llama", "qwen2", "qwen3")
"""GGUF's names for them are transformers' own."""

SIZES = {
    "vocab_size": gguf.Keys.LLM.VOCAB_SIZE,
    "max_position_embeddings": gguf.Keys.LLM.CONTEXT_LENGTH,
    "hidden_size": gguf.Keys.LLM.EMBEDDING_LENGTH,
    "intermediate_size": gguf.Keys.LLM.FEED_FORWARD_LENGTH,
    "num_hidden_layers": gguf.Keys.LLM.BLOCK_COUNT,
    "num_attention_heads": gguf.Keys.Attention.HEAD_COUNT,
    "num_key_value_heads": gguf.Keys.Attention.HEAD_COUNT_KV,
    "head_dim": gguf.Keys.Attention.KEY_LENGTH,
}
ROPE_DIVISORS = "rope_freqs.weight"

_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_INNER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_ROPE_KEYS = {
    "default": set[str](),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
}


def check_architecture(config: dict[str, Any]) -> None:
    """Refuse what llama.cpp would compute differently, above all where short texts hide it."""
    kind = config["model_type"]
    if kind not in ARCHITECTURES:
        raise UsageError(
            f"GGUF export takes {', '.join(ARCHITECTURES)}, but this model's architecture is "
            f"{kind}. Use --format merged, and then llama.cpp's own converter."
        )
    rope = config["rope_parameters"]
    scaling = rope["rope_type"]
    spare = rope.keys() - {"rope_type", "type", "rope_theta"} - _ROPE_KEYS.get(scaling, set())
    faults = {
        f"{scaling} rope scaling": scaling not in _ROPE_KEYS
        or (scaling == "llama3" and kind != "llama"),
        f"{', '.join(sorted(spare))} in its rope": spare,
        "a sliding window": "sliding_attention" in (config.get("layer_types") or ()),
        f"the activation {config['hidden_act']}": config["hidden_act"] != "silu",
        "attention biases": kind == "qwen3" and config["attention_bias"],
    }
    for fault in filter(faults.get, faults):
        raise UsageError(f"GGUF export does not take {kind} with {fault}. Use --format merged.")


def tensor_names(blocks: int) -> dict[str, str]:
    """GGUF's name for each of transformers'."""
    layers = _OUTER | {
        f"model.layers.{index}.{theirs}": f"blk.{index}.{ours}"
        for index in range(blocks)
        for theirs, ours in _INNER.items()
    }
    return {f"{a}.{end}": f"{b}.{end}" for a, b in layers.items() for end in ("weight", "bias")}


def reordered(name: str, tensor: Array, config: dict[str, Any], *, back: bool = False) -> Array:
    """llama.cpp's Llama rotates neighbouring channels, where transformers pairs a head's halves."""
    if config["model_type"] != "llama" or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return tensor
    half = config["head_dim"] // 2
    pairs = (half, 2) if back else (2, half)
    return tensor.reshape(-1, *pairs, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


def llama3_divisors(rope: dict[str, Any], head_dim: int) -> Array:
    """What Llama 3 divides each frequency by: 1 for fast ones, `factor` for slow ones."""
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
