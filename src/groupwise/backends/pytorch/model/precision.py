"""What a model is held and computed in on a CPU, where `dtype=auto` goes by the instruction set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig

from groupwise.backends.common.adapters import is_mlx_adapter
from groupwise.backends.pytorch.kernels.choosing import Cpu
from groupwise.backends.pytorch.model.storage import float32_skeleton, is_stored_in_bfloat16
from groupwise.config import Config


@dataclass(frozen=True)
class Compact:
    """A model that is to keep its frozen matrices in bfloat16, and all else in float32."""

    skeleton: Any
    products: torch.dtype
    """The type that the inputs of those matrices are rounded to."""


def choose_compact(config: Config, cpu: Cpu, *, training: bool) -> Compact | None:
    """None if the model is to be loaded whole in one type, as it is on a GPU."""
    if not (cpu.compiled and isinstance(config.model, str) and config.quantization == "none"):
        return None
    if (training and config.tuning == "full") or not _leaves_base_alone(config.adapter):
        return None
    # Only a user's own word may round weights: a merged model's small updates would be lost.
    if config.dtype != "bfloat16" and not is_stored_in_bfloat16(config.model):
        return None
    if (skeleton := float32_skeleton(config.model)) is None:
        return None
    dtype: str = config.dtype
    if dtype == "auto":
        # On a CPU, vLLM is started in float32.
        suits = cpu.has_bfloat16 and not config.uses_servers
        dtype = config.resumed_dtype or ("bfloat16" if suits else "float32")
    return Compact(skeleton, torch.bfloat16 if dtype == "bfloat16" else torch.float32)


def _leaves_base_alone(adapter: str | None) -> bool:
    """Whether PEFT will load it without copying or writing to the model's own matrices."""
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
