"""Load one of mlx-lm's models, quantised and with an adapter if the options say so."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from huggingface_hub import snapshot_download
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.models import cache

from groupwise.backends.choosing import Unsuited
from groupwise.backends.common.model_config import older_terms
from groupwise.config import ModelOptions
from groupwise.errors import UsageError, first_line

GROUP_SIZE = 64
"""How many weights share a scale when quantised, as mlx-lm has it."""


class Loaded(NamedTuple):
    model: Any
    config: dict[str, Any]
    folder: Path
    name: str
    """What an adapter records as its base."""
    dtype: mx.Dtype
    stop_ids: frozenset[int]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).rpartition(".")[2]

    @property
    def vocabulary(self) -> int:
        return int(self.config["vocab_size"])


def load_model(options: ModelOptions) -> Loaded:
    name, folder = _fetch(options.model, ["*.json", "model*.safetensors"])
    try:
        settings = json.loads((folder / "config.json").read_text("utf-8"))
        model, config = utils.load_model(folder, lazy=True, model_config=older_terms(settings))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise Unsuited(f"mlx-lm cannot load {name}: {first_line(error)}") from error
    _check_structure(model, config)
    on_gpu = mx.default_device() == mx.gpu
    dtype = {"float32": mx.float32, "bfloat16": mx.bfloat16}.get(
        options.dtype, mx.bfloat16 if on_gpu else mx.float32
    )
    if options.quantization != "none":  # First, so that dtype has no bearing on the rounding.
        _quantize(model, config, options)
    model.set_dtype(dtype)
    model.freeze()
    for block in model.layers:  # One at a time, so that the stored weights are never all held too.
        mx.eval(block.parameters())
    mx.eval(model.parameters())
    # mlx-lm puts those of the generation config in place of the model's.
    ends = [source.get("eos_token_id") for source in (settings, config)]
    stop_ids = frozenset(i for end in ends for i in ([end] if isinstance(end, int) else end or ()))
    return Loaded(model, config, folder, name, dtype, stop_ids)


def save_model(loaded: Loaded, folder: Path) -> None:
    """One that has neither an adapter nor quantised layers, in transformers' format."""
    with (folder / "model.safetensors").open("wb") as file:  # Its errors are then OSErrors.
        mx.save_safetensors(file, dict(tree_flatten(loaded.model.parameters())), {"format": "pt"})
    config = json.loads((loaded.folder / "config.json").read_text("utf-8"))
    for stale in ("torch_dtype", "quantization", "quantization_config"):
        config.pop(stale, None)
    config["dtype"] = loaded.dtype_name
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
    if (generation := loaded.folder / "generation_config.json").exists():
        shutil.copyfile(generation, folder / generation.name)


def adapter_folder(name: str) -> Path:
    return _fetch(name, ["adapter*"])[1]


def _fetch(name: str, patterns: list[str]) -> tuple[str, Path]:
    if (path := Path(name)).exists():
        return str(path.resolve()), path
    try:
        return name, Path(snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot load {name}: {first_line(error)} Give a Hub name or a folder."
        ) from error


def _check_structure(model: Any, config: dict[str, Any]) -> None:
    kind = config["model_type"]
    # Only then are a weight's names the same here as in transformers, and so in an adapter.
    if getattr(model.get("model"), "layers", None) is None:
        raise Unsuited(f"mlx-lm names the layers of {kind} models otherwise than transformers does")
    kinds = [type(layer) for layer in cache.make_prompt_cache(model)]
    if len(kinds) != len(model.layers) or set(kinds) - {cache.KVCache, cache.RotatingKVCache}:
        raise Unsuited(f"{kind} models keep more than each block's keys and values")


def _quantize(model: Any, config: dict[str, Any], options: ModelOptions) -> None:
    if is_quantized(model):
        raise UsageError(f"{options.model} is quantised already. Leave quantization unset.")

    def wanted(_: str, layer: Any) -> bool:
        return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % GROUP_SIZE == 0

    for block in model.layers:
        nn.quantize(block, GROUP_SIZE, int(options.quantization[0]), class_predicate=wanted)
    if not is_quantized(model):
        raise UsageError(
            f"MLX quantises layers whose width is a multiple of {GROUP_SIZE}, and this "
            f"{config['model_type']} model has none. Leave quantization unset."
        )


def is_quantized(model: Any) -> bool:
    return any("scales" in module for module in model.modules())
