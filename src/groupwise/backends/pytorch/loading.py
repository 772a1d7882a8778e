"""Load a model and give it the LoRA adapter that will train."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, PeftType, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from groupwise.backends.pytorch.device import choose_device, choose_dtype, is_out_of_memory
from groupwise.config import LoraOptions, ModelOptions
from groupwise.errors import UsageError, first_line, suggestion


def load_model(options: ModelOptions) -> Any:
    """The model on its device, with `options.adapter` if there is one."""
    model = options.model
    if isinstance(model, str):
        model = _from_pretrained(model, options)
    elif isinstance(model, PreTrainedModel | PeftModel):
        if options.device != "auto":
            model.to(choose_device(options))
        if options.dtype != "auto":
            model.to(choose_dtype(options, model.device))
    else:
        raise UsageError(
            f"model is a {type(model).__name__}. Give a Hub name, a folder, or a loaded "
            "transformers or PEFT model."
        )
    if not isinstance(model, PeftModel) and hasattr(model, "peft_config"):
        raise UsageError(
            "The model already has adapter layers inside it. Give the base model as model and "
            "the adapter's folder as adapter, or pass a PeftModel."
        )
    if options.adapter is None:
        return model
    if isinstance(model, PeftModel):
        raise UsageError("The model already has an adapter. Leave adapter unset.")
    try:
        return PeftModel.from_pretrained(model, options.adapter)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"Cannot load the adapter {options.adapter}: {first_line(error)} "
            "Give a PEFT adapter that was trained on this model."
        ) from error


def _from_pretrained(name: str, options: ModelOptions) -> Any:
    device = choose_device(options)
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=choose_dtype(options, device), trust_remote_code=False
        )
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(
            f"Cannot load the model {name}: {first_line(error)} "
            "Give the Hub name or the folder of a causal language model."
        ) from error
    if Path(name).exists():  # The adapter records this name, and may be loaded from elsewhere.
        model.name_or_path = str(Path(name).resolve())
    try:
        return model.to(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(
            f"The weights of {name} do not fit on {device}. Use a smaller model, or device=cpu."
        ) from error


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """The name and the list of the decoder's repeated blocks."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.ModuleList)]
    if not lists:
        raise UsageError(f"{type(model).__name__} has no list of blocks for LoRA to tune.")
    return max(
        lists, key=lambda item: (len(item[1]) == count, sum(map(torch.numel, item[1].parameters())))
    )


def make_trainable(model: Any, options: LoraOptions, seed: int) -> PeftModel:
    """Add a new adapter, or unfreeze the one that the model has."""
    if model.get_input_embeddings().weight.dtype == torch.float16:
        raise UsageError("Gradients underflow in float16. Set dtype to bfloat16 or float32.")
    if isinstance(model, PeftModel):
        _continue_adapter(model, options)
        adapted = model
    else:
        adapted = _add_adapter(model, options, seed)
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # bfloat16 would swallow any update below 0.4% of a weight.
            parameter.data = parameter.data.float()
    return adapted


def _continue_adapter(model: PeftModel, options: LoraOptions) -> None:
    for name, field in LoraOptions.model_fields.items():
        if getattr(options, name) != field.default:
            raise UsageError(f"{name} shapes a new adapter, but the model has one. Leave it unset.")
    if model.active_peft_config.peft_type != PeftType.LORA:
        raise UsageError("Only a LoRA adapter can be trained further. Merge this one first.")
    model.set_adapter(model.active_adapter)  # An adapter that was loaded for inference is frozen.


def _add_adapter(model: Any, options: LoraOptions, seed: int) -> PeftModel:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha or 2 * options.lora_rank,
        target_modules=_target_names(model, options),
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right for each layer.
        torch.default_generator.manual_seed(seed)
        adapted = get_peft_model(model, config)
    assert isinstance(adapted, PeftModel)
    return adapted


def _target_names(model: Any, options: LoraOptions) -> list[str]:
    prefix, blocks = find_blocks(model)
    count = options.lora_layers or len(blocks)
    if count > len(blocks):
        raise UsageError(f"lora_layers is {count}, but the model has {len(blocks)} blocks.")
    names = [
        f"{name}.{leaf}"
        for index in range(len(blocks) - count, len(blocks))
        for name, module in blocks[index].named_modules(prefix=f"{prefix}.{index}")
        for leaf, layer in module.named_children()
        if isinstance(layer, nn.Linear | Conv1D)
        # State-space kernels read these weights directly, and would bypass an adapter.
        and not (hasattr(module, "conv1d") and leaf in ("out_proj", "dt_proj"))
    ]
    leaves = sorted({name.rpartition(".")[2] for name in names})
    for wanted in options.lora_targets or ():
        if wanted not in leaves:
            raise UsageError(
                f"lora_targets names {wanted!r}, but the blocks' linear layers are "
                f"{', '.join(leaves)}.{suggestion(wanted, leaves)}"
            )
    if not names:
        raise UsageError("The model's blocks have no linear layer, so nothing would train.")
    return [name for name in names if name.rpartition(".")[2] in (options.lora_targets or leaves)]
