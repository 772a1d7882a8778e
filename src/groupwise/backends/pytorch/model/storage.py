"""A float32 model whose frozen matrices stay in bfloat16, as its checkpoint has them.

Widening is exact, so it is the same model in half the memory. Each such `weight` is a
parametrization that reads as float32, which is all that transformers and PEFT ever see. The kernels
read what is stored.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file


class _Widen(nn.Module):
    """One of these serves all of a model's matrices."""

    def __init__(self) -> None:
        super().__init__()
        self.read: Callable[[Tensor], Tensor] = Tensor.float

    def forward(self, stored: Tensor) -> Tensor:
        return self.read(stored)


@contextmanager
def keeping_last_weight(model: nn.Module) -> Iterator[None]:
    """To put an adapter on a layer PEFT reads its weight twenty times, and each would be a copy."""
    shared = [module for module in model.modules() if isinstance(module, _Widen)]
    for widen in shared:
        widen.read = lru_cache(maxsize=1)(Tensor.float)
    try:
        yield
    finally:
        for widen in shared:
            widen.read = Tensor.float


def is_compact(module: nn.Module) -> bool:
    if not parametrize.is_parametrized(module, "weight"):
        return False
    return [type(step) for step in module.parametrizations["weight"]] == [_Widen]  # type: ignore[index]


def stored_weight(module: Any) -> Tensor:
    """The module's weight as it is held, without the copy that reading `weight` may make."""
    weight: Tensor = (
        module.parametrizations.weight.original if is_compact(module) else module.weight
    )
    return weight


def activation_dtype(model: Any) -> torch.dtype:
    embeddings = model.get_input_embeddings()
    return torch.float32 if is_compact(embeddings) else stored_weight(embeddings).dtype


def kind_of(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module) if is_compact(module) else type(module)


def is_stored_in_bfloat16(name: str) -> bool:
    """By the files' own headers, since a config can misname the type."""

    def fetch(file: str) -> Any:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    try:
        files = {SAFE_WEIGHTS_NAME}
        if not fetch(SAFE_WEIGHTS_NAME):
            index = json.loads(Path(fetch(SAFE_WEIGHTS_INDEX_NAME)).read_bytes())
            files = set(index["weight_map"].values())
        kinds = set()
        for file in files:
            with safe_open(fetch(file), "pt") as tensors:
                kinds |= {tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118
    except (OSError, ValueError, KeyError, TypeError, SafetensorError):
        return False  # It is in another format, or loading it will say what is wrong.
    return {kind for kind in kinds if "F" in kind} == {"BF16"}


def float32_skeleton(name: str) -> Any | None:
    """The model with no weights, if its size is in plain linear layers and embeddings."""
    from accelerate import init_empty_weights

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            return None
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            skeleton = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
    except (OSError, ValueError, ImportError):  # Loading it will say what is wrong.
        return None
    has_others = any(
        weight.ndim > 1 and not isinstance(module, nn.Linear | nn.Embedding)
        for module in skeleton.modules()
        for weight in module.parameters(recurse=False)
    )
    return None if has_others else skeleton


def make_compact(model: Any, skeleton: Any) -> None:
    """Turn a model that was loaded in bfloat16 into such a float32 one."""
    saved = set(model.state_dict())
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_floating_point():
            # Those that the model computes for itself were rounded when it was built.
            buffer.data = buffer.float() if name in saved else skeleton.get_buffer(name)
    widen = _Widen()
    for module in list(model.requires_grad_(False).modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            is_matrix = name == "weight" and type(module) in (nn.Linear, nn.Embedding)
            if is_matrix and weight.dtype == torch.bfloat16:
                parametrize.register_parametrization(module, name, widen, unsafe=True)
            elif weight.is_floating_point():  # A new parameter, since a head may share this one.
                setattr(module, name, nn.Parameter(weight.float(), requires_grad=False))
    model.config.dtype = torch.float32
