"""Write a model in mlx-lm's format, and load exports just as mlx-lm's own users will."""

import io
import json
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils
from mlx_lm.tuner.utils import load_adapters

from groupwise.backends.common.model_config import for_mlx
from groupwise.backends.mlx.pretrained import (
    GROUP_SIZE,
    load_model,
    model_folder,
    read_model,
    rearranged,
    save_model,
    unround_scale,
)
from groupwise.config import ModelOptions
from groupwise.errors import UsageError, first_line
from groupwise.types import Logprobs, TokenGroup, TokenIds


def convert(source: Path, folder: Path, bits: int | None) -> int:
    """Write the weights and config.json of the float32 transformers model in `source`.

    Returns how many layers could not be quantised, since their rows do not divide into groups.
    """
    settings = for_mlx(json.loads((source / "config.json").read_text("utf-8")))
    model, config = _load(str(source), settings=settings)
    unquantized = 0
    if bits:
        model.set_dtype(mx.bfloat16)
        config["dtype"] = "bfloat16"
    if bits in (4, 8):
        with redirect_stdout(io.StringIO()):  # It prints a line of its own.
            model, config = utils.quantize_model(model, config, GROUP_SIZE, bits)
        unquantized = sum(hasattr(module, "to_quantized") for module in model.modules())
    utils.save_model(folder, model, donate_model=True)
    utils.save_config(config, folder / "config.json")
    return unquantized


def save_dequantized(options: ModelOptions, folder: Path) -> None:
    """Save a base model in float32 for transformers, with the values of MLX's quantisation."""
    loaded = load_model(options.model_copy(update={"dtype": "float32"}))
    if name := rearranged(loaded):
        raise UsageError(
            f"MLX holds this quantised model in a layout of its own, as at {name}, so it cannot be "
            "merged. Use --format mlx-adapter."
        )
    model = utils.dequantize_model(loaded.model)
    model.set_dtype(mx.float32)
    save_model(loaded._replace(model=model), folder)


def stock_logprobs(name: str, adapter: Path | None, groups: Sequence[TokenGroup]) -> Logprobs:
    """Return log-probabilities from mlx-lm's stock forward pass.

    It runs in float32, so that only the weights can make a difference.
    """
    model, _ = _load(name, adapter)
    model.set_dtype(mx.float32)
    unround_scale(model.get("language_model", model))

    def logprobs(prompt: TokenIds, ids: TokenIds) -> Any:
        logits = model(mx.array([prompt + ids]))[0][len(prompt) - 1 : -1]
        chosen = logits[mx.arange(len(ids)), mx.array(ids)]
        return (chosen - mx.logsumexp(logits, axis=-1)).tolist()

    return [[tuple(logprobs(prompt.ids, ids)) for ids in group] for prompt, group, *_ in groups]


def _load(
    name: str, adapter: Path | None = None, settings: dict[str, Any] | None = None
) -> tuple[Any, dict[str, Any]]:
    try:
        model, config = read_model(model_folder(name)[1], settings)
        if adapter:
            model = load_adapters(model, str(adapter)).eval()
        model(mx.array([[0]]))  # Nothing is computed, but a config that it misread fails here.
    except (OSError, ValueError, TypeError, LookupError) as error:
        raise UsageError(
            f"mlx-lm cannot run this model: {first_line(error).rstrip('.: ')}. Use --format "
            "merged or adapter."
        ) from error
    return model, config
