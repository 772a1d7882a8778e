"""The flags of the Metaskepsis maths suite's export_model. Its merge_models has our own."""

from collections.abc import Sequence
from pathlib import Path

from groupwise.compat.flags import take_flags
from groupwise.errors import UsageError

RENAMES = {"model_name": "model", "output_dir": "output"}
NO_EFFECT = {"adapter_name": "a run has one adapter, and a merged model none"}


def for_export(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command line in our words, and a note on each flag that has no effect."""
    quantize = "--quantize" in argv
    rest, taken = take_flags(
        [word for word in argv if word != "--quantize"], [*RENAMES, *NO_EFFECT]
    )
    has_bits = "bits" in take_flags(rest, ["bits"])[1]
    if (quantize or taken) and quantize != has_bits:
        raise UsageError("--quantize and --bits go together here. Give both, or neither.")

    # The suite gives the weights' folder as --checkpoint, where we take it as the first word.
    others, found = take_flags(rest, ["checkpoint"])
    if "checkpoint" in found and _is_folder(found["checkpoint"]):
        rest = [found["checkpoint"], *others]
    renamed = [f"--{ours}={taken[theirs]}" for theirs, ours in RENAMES.items() if theirs in taken]
    notes = [
        f"--{name.replace('_', '-')} has no effect: {why}."
        for name, why in NO_EFFECT.items()
        if name in taken
    ]
    return [*renamed, *rest], notes


def _is_folder(checkpoint: str) -> bool:
    is_ours = (
        checkpoint in ("final", "best", "latest") or checkpoint.removeprefix("step-").isdigit()
    )
    return not is_ours and ("/" in checkpoint or Path(checkpoint).is_dir())
