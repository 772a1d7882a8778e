"""Choose what trains: a new adapter, the one that the model has, or its own weights."""

import warnings
from typing import Any

import torch
from peft import LoraConfig, PeftModel, PeftType, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from groupwise.backends.common.trainable import (
    Counts,
    check_continuing,
    check_plain,
    describe,
    lora_alpha,
    lora_targets,
    tuned_blocks,
)
from groupwise.backends.pytorch.model.experts import expert_weights
from groupwise.backends.pytorch.model.mixers import is_mixer
from groupwise.backends.pytorch.model.multimodal import text_modules
from groupwise.backends.pytorch.model.pretrained import find_blocks, refuse_dora_on_int8
from groupwise.backends.pytorch.model.storage import activation_dtype, keeping_last_weight
from groupwise.config import TuningOptions
from groupwise.errors import UsageError


def make_trainable(model: Any, options: TuningOptions, seed: int) -> Any:
    """Return the model, or a PEFT model around it, with gradients on the weights that train."""
    if activation_dtype(model) == torch.float16:
        raise UsageError("Gradients underflow in float16. Set dtype to bfloat16 or float32.")
    if options.tuning == "full":
        return _unfreeze(model, options)
    if isinstance(model, PeftModel):
        _continue_adapter(model, options)
        adapted = model
    else:
        adapted = _add_adapter(model, options, seed)
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # bfloat16 would swallow any update below 0.4% of a weight.
            parameter.data = parameter.data.float()
    return adapted


def _unfreeze(model: Any, options: TuningOptions) -> Any:
    check_plain(
        is_plain=not (isinstance(model, PeftModel) or getattr(model, "is_quantized", False))
    )
    model.requires_grad_(False)
    for module in () if options.lora_layers else text_modules(model):
        module.requires_grad_(True)
    _, blocks = find_blocks(model)
    for index in tuned_blocks(len(blocks), options):
        blocks[index].requires_grad_(True)
    return model


def _continue_adapter(model: PeftModel, options: TuningOptions) -> None:
    if model.active_peft_config.peft_type != PeftType.LORA:
        raise UsageError("Only a LoRA adapter can be trained further. Merge this one first.")
    adapter = model.active_peft_config
    layers = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    check_continuing(options, layers, adapter.r, adapter.lora_alpha, is_dora=adapter.use_dora)
    if options.lora_experts and not adapter.target_parameters:
        raise UsageError("The model's adapter leaves the experts alone. Leave lora_experts out.")
    model.set_adapter(model.active_adapter)  # An adapter that was loaded for inference is frozen.
    for module in set(model.get_base_model().modules()) - text_modules(model.get_base_model()):
        for weight in module.parameters(recurse=False):  # The vision encoder's output is cached.
            weight.requires_grad_(False)


def _add_adapter(model: Any, options: TuningOptions, seed: int) -> PeftModel:
    if options.tuning == "dora":
        refuse_dora_on_int8(model)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=lora_alpha(options),
        use_dora=options.tuning == "dora",
        target_modules=_target_names(model, options),
        target_parameters=_expert_names(model, options) if options.lora_experts else None,
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), keeping_last_weight(model):
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right for each layer.
        torch.default_generator.manual_seed(seed)
        adapted = get_peft_model(model, config)
    assert isinstance(adapted, PeftModel)
    return adapted


def _target_names(model: Any, options: TuningOptions) -> list[str]:
    prefix, blocks = find_blocks(model)
    names = [
        f"{name}.{leaf}"
        for index in tuned_blocks(len(blocks), options)
        for name, module in blocks[index].named_modules(prefix=f"{prefix}.{index}")
        for leaf, layer in module.named_children()
        if isinstance(layer, nn.Linear | Conv1D)
        # State-space kernels read these weights directly, and would bypass an adapter.
        and not (_is_state_space(module) and leaf in ("out_proj", "dt_proj"))
    ]
    return lora_targets(names, options)


def _is_state_space(module: nn.Module) -> bool:
    return hasattr(module, "conv1d") and not is_mixer(module)


def _expert_names(model: Any, options: TuningOptions) -> list[str]:
    prefix, blocks = find_blocks(model)
    tuned = tuned_blocks(len(blocks), options)
    if not (names := [n for i in tuned for n in expert_weights(blocks[i], f"{prefix}.{i}")]):
        raise UsageError("The tuned blocks have no experts. Leave lora_experts out.")
    return names


def describe_training(model: Any, options: TuningOptions) -> str:
    def size(weight: Any) -> int:
        state = getattr(weight, "quant_state", None)  # 4-bit weights are packed in pairs.
        return int(state.shape.numel() if state else weight.numel())

    weights = {weight for part in text_modules(model) for weight in part.parameters(recurse=False)}
    layers = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    adapter = {weight for name, weight in model.named_parameters() if ".lora_" in name}
    experts = [*expert_weights(model).values()]
    counts = Counts(
        all=sum(map(size, weights - adapter)),
        trained=sum(size(weight) for weight in weights if weight.requires_grad),
        quantised=sum(size(weight) for weight in weights if not weight.is_floating_point()),
        experts=sum(map(size, experts)),
        quantised_experts=False,
    )
    return describe(options, [name.removesuffix(".base_layer") for name in layers], counts)
