"""A weight of a multimodal checkpoint's text model has another name in each library."""

import re

_WRAPPED = re.compile(r"\b(?:model\.)?(?:language|text)_model\.(?:model\.)?(?=(lm_head)?)")
IN_TRANSFORMERS, IN_MLX = "model.language_model.", "language_model.model."


def text_name(name: str) -> str:
    """As the text model alone would have it, such as model.layers.0.mlp."""
    return _WRAPPED.sub(lambda found: "" if found[1] else "model.", name, count=1)
