"""A weight of a multimodal checkpoint's text model has another name in each library."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

_WRAPPED = re.compile(r"\b(?:model\.)?(?:language|text)_model\.(?:model\.)?(?=(lm_head)?)")
IN_TRANSFORMERS, IN_MLX = "model.language_model.", "language_model.model."


def text_name(name: str) -> str:
    """As the text model alone would have it, such as model.layers.0.mlp."""
    return _WRAPPED.sub(lambda found: "" if found[1] else "model.", name, count=1)


def upgraded(state: Mapping[str, T], trained: Iterable[str]) -> dict[str, T]:
    """A learner's state, from a run that may have held only a multimodal model's text model."""
    names = {text_name(name): name for name in trained}
    parts = ((*key.partition("/"), value) for key, value in state.items())
    return {f"{kind}/{names.get(name, name)}": value for kind, _, name, value in parts}


def may_be_new(key: str) -> bool:
    """An older run had no adapter on the gated delta rule's output, which then starts at zero."""
    return "linear_attn.out_proj.lora_" in key
