"""What a model is held and computed in on a CPU, where `dtype=auto` goes by the instruction set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig

from groupwise.backends.common.adapters import is_mlx_adapter
from groupwise.backends.pytorch.kernels.cpu import Cpu
from groupwise.backends.pytorch.model.storage import float32_skeleton, stored_types
from groupwise.config import ModelSpec


@dataclass(frozen=True)
class Compact:
    """A model that is to keep its frozen matrices in bfloat16, and all else in float32."""

    skeleton: Any
    products: torch.dtype
    """The type that the inputs of those matrices are rounded to."""
    read_as: str = "bfloat16"
    """The type to load in: float32 if the checkpoint has float32 vectors, to keep them exact."""


def choose_compact(spec: ModelSpec, cpu: Cpu) -> Compact | None:
    """Return how to keep a frozen base in bfloat16, or None to load it whole in one type."""
    if not (cpu.compiled and isinstance(spec.model, str) and spec.quantization == "none"):
        return None
    if not _leaves_base_alone(spec.adapter):
        return None
    # Round weights only if dtype asks for it: a merged model's small updates would be lost.
    matrices, others = stored_types(spec.model)
    if spec.dtype != "bfloat16" and matrices != {"BF16"}:
        return None
    if (skeleton := float32_skeleton(spec.model)) is None:
        return None
    dtype: str = spec.dtype
    if dtype == "auto":
        dtype = spec.auto_dtype or cpu.fastest_products
    read_as = "float32" if matrices == {"BF16"} and others - matrices else "bfloat16"
    return Compact(skeleton, getattr(torch, dtype), read_as)


def _leaves_base_alone(adapter: str | None) -> bool:
    """Return whether PEFT will load the adapter without copying or changing the base's matrices."""
    if adapter is None or is_mlx_adapter(Path(adapter)):
        return True
    try:
        settings = PeftConfig.from_pretrained(adapter)
    except (OSError, ValueError, TypeError, KeyError):  # Loading it will say what is wrong.
        return False
    return (
        isinstance(settings, LoraConfig)
        and settings.init_lora_weights in (True, False, "gaussian")
        and not (settings.modules_to_save or settings.trainable_token_indices)
        and not (settings.target_parameters or settings.layer_replication or settings.lora_bias)
    )
