"""Which blocks and layers the tuning options name, in any framework's model."""

from collections.abc import Sequence

from groupwise.config import TuningOptions
from groupwise.errors import UsageError, suggestion


def tuned_blocks(blocks: int, options: TuningOptions) -> range:
    count = options.lora_layers or blocks
    if count > blocks:
        raise UsageError(f"lora_layers is {count}, but the model has {blocks} blocks.")
    return range(blocks - count, blocks)


def lora_targets(names: Sequence[str], options: TuningOptions) -> list[str]:
    """Those of the tuned blocks' linear layers that get an adapter."""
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


def lora_alpha(options: TuningOptions) -> float:
    return options.lora_alpha or 2 * options.lora_rank


def check_continuing(options: TuningOptions, *, is_dora: bool) -> None:
    """An adapter that the model already has keeps its own shape."""
    for name in ("lora_rank", "lora_alpha", "lora_layers", "lora_targets"):
        if getattr(options, name) != TuningOptions.model_fields[name].default:
            raise UsageError(f"{name} shapes a new adapter, but the model has one. Leave it unset.")
    if options.tuning == "dora" and not is_dora:
        raise UsageError("tuning is dora, but the model's adapter is plain LoRA. Leave it unset.")


def check_plain(*, is_plain: bool) -> None:
    if not is_plain:
        raise UsageError(
            "tuning=full needs a plain model, but this one has an adapter or is quantised. Merge "
            "or dequantise it first, or leave tuning unset."
        )
