"""Tiny checkpoints in the layout that each family is published in: wrapper, names and types."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from groupwise.backends.common.model_config import complete_model
from tests.helpers import exports, tiny

_TEXT = {
    **tiny.COMMON,
    "vocab_size": exports.SIZE,
    "hidden_size": 48,  # Its square root is no bfloat16.
    "intermediate_size": 64,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_SIGLIP = _VISION | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 48, "patch_size": 2, "num_position_embeddings": 4}
_SCALED = {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}
_LONG = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_LONG |= {"short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 9.0, 30.0]}
_SPARE = exports.SIZE - 1
"""An id for a picture, which no test's text has."""

FAMILIES = {
    "Llama": ("llama", {"rope_parameters": exports.ROPE}, None),
    "Qwen2": ("qwen2", {}, None),
    "Qwen3": ("qwen3", {"head_dim": 16}, None),
    "Qwen3-MoE": ("qwen3_moe", tiny.FAST["qwen3_moe"], None),
    "Qwen3-Next": ("qwen3_next", tiny.FAST["qwen3_next"], None),
    "Qwen3.5": (
        "qwen3_5",
        tiny.FAST["qwen3_5_text"] | {"tie_word_embeddings": True},
        {"vision_config": _QWEN_VISION, "tie_word_embeddings": True},
    ),
    "Qwen3.5-MoE": (
        "qwen3_5_moe",
        tiny.FAST["qwen3_5_text"] | tiny.SHARED_EXPERT,
        {"vision_config": _QWEN_VISION},
    ),
    "LFM2": ("lfm2", tiny.FAST["lfm2"], None),
    "Gemma 3": (
        "gemma3",
        tiny.FAST["gemma3_text"]
        | {"rope_parameters": {"full_attention": _SCALED, "sliding_attention": tiny.PLAIN_ROPE}},
        {"vision_config": _SIGLIP, "mm_tokens_per_image": 4, "image_token_index": _SPARE},
    ),
    "Gemma 4": (
        "gemma4",
        tiny.FAST["gemma4_text"] | {"vocab_size_per_layer_input": exports.SIZE},
        {"vision_config": _VISION | {"num_hidden_layers": 1, "position_embedding_size": 4}},
    ),
    "Phi-4-mini": (
        "phi3",
        {"rope_parameters": _LONG, "original_max_position_embeddings": 256},
        None,
    ),
    "gpt-oss, in bfloat16": ("gpt_oss", tiny.FAST["gpt_oss"], None),
    "SmolVLM": (
        "idefics3",
        {"model_type": "llama"},
        {"vision_config": _SIGLIP, "image_token_id": _SPARE, "pad_token_id": tiny.PAD},
    ),
}
PROCESSOR = "preprocessor_config.json"
DRAFT_HEAD = "mtp.fc.weight"


def publish(family, folder="base"):
    kind, text, wrapper = FAMILIES[family]
    torch.manual_seed(0)
    if wrapper:
        config = AutoConfig.for_model(
            kind, text_config=_TEXT | text, vocab_size=exports.SIZE, **wrapper
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_TEXT | text))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.add_(0.2 * torch.randn(weight.shape))
    exact = {name: value.clone() for name, value in model.state_dict().items()}
    model.bfloat16().save_pretrained(folder, save_original_format=kind != "qwen3_5_moe")
    complete_model(Path(folder), None, {})  # Published configs are in transformers 4's terms.
    exports.byte_level("qwen2" if "qwen" in kind else "llama-bpe").save_pretrained(folder)
    if wrapper:
        Path(folder, PROCESSOR).write_text(json.dumps({"size": {"longest_edge": 16}}))
    if kind == "qwen3_5":  # It has a head for speculative decoding, and some float32 vectors.
        fine = {name: value for name, value in exact.items() if name.endswith("A_log")}
        rewrite(folder, lambda tensors: tensors | fine | {DRAFT_HEAD: torch.ones(2, 2).bfloat16()})
    return str(folder)


def rewrite(folder, change):
    path = Path(folder, "model.safetensors")
    tensors = change({name: value.clone() for name, value in load_file(path).items()})
    save_file({name: value.contiguous() for name, value in tensors.items()}, path, {"format": "pt"})


def as_text_model(checkpoint):
    """Rename a checkpoint's weights as format 1 first had them, without the multimodal wrapper."""
    path = Path(checkpoint, "learner.safetensors")
    state = {name: value.clone() for name, value in load_file(path).items()}
    assert all("language_model." in name for name in state)
    save_file({name.replace("language_model.", ""): value for name, value in state.items()}, path)
    Path(checkpoint, "checksums.json").unlink(missing_ok=True)


def stock(folder):
    is_wrapped = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    kind = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32)


def stored(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}
