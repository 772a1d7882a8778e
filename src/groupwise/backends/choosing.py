"""Which framework runs a model."""

import importlib.util
import json
import logging
import platform
from pathlib import Path

from groupwise.config import Config
from groupwise.errors import UsageError

log = logging.getLogger(__name__)


class Unsuited(UsageError):
    """Why MLX cannot run a model that PyTorch may."""


def on_apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def prefers_mlx(config: Config) -> bool:
    """Whether to try MLX first. With backend=auto, whatever keeps a Mac from it is said."""
    if config.backend != "auto":
        return config.backend == "mlx"
    if isinstance(config.model, str) and is_mlx_quantized(config.model):
        return True
    if not on_apple_silicon() or not isinstance(config.model, str):
        return False
    if not isinstance(config.reference_model, str | None):
        return False
    # The two quantise differently, so a saved recipe with auto must always mean the same one.
    if asked := config.differing("device", "quantization", "fast_path", "cpu_kernels"):
        log.warning("Using PyTorch, since %s is set. For MLX, give backend=mlx.", asked[0])
        return False
    if importlib.util.find_spec("mlx_lm") is None:
        log.warning("Using PyTorch. For MLX, install Groupwise's mlx extra: pip install mlx-lm")
        return False
    return True


def is_mlx_quantized(model: str) -> bool:
    """Whether the weights are in MLX's own form. A Hub model's config came with its tokenizer."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = Path(model, "config.json")
        if not path.exists():
            path = Path(try_to_load_from_cache(model, "config.json"))  # type: ignore[arg-type]
        return "bits" in json.loads(path.read_bytes())["quantization"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
