"""The flags of the Metaskepsis maths suite's training and benchmark scripts."""

import re
import sys
from collections.abc import Collection, Sequence
from typing import Any

from groupwise.config import Config
from groupwise.errors import UsageError
from groupwise.recipe import configure, option_name
from groupwise.tasks import TASKS

TRAINING_RENAMES = {
    "dataset": "data",
    "dropout": "lora_dropout",
    "eval_steps": "eval_every",
    "lora_r": "lora_rank",
    "save_steps": "save_every",
}
COMPONENTS = {"correctness_weight": "correct", "clarity_weight": "clarity", "step_weight": "steps"}
COUNTS = ("batch_size", "max_seq_length", "max_steps")
"""Their meaning depends on other options."""

EVAL_RENAMES = {
    "main": "model",
    "auxiliary": "auxiliary_model",
    "dataset": "data",
    "best_of": "samples",
}
AUXILIARY = ("auxiliary", "auxiliary_port")
PORTS = {"main_port": "url", "auxiliary_port": "auxiliary_url"}


def for_training(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command line in our words, and the flags that `apply` has yet to settle."""
    rest, taken = _take(argv, [*TRAINING_RENAMES, *COMPONENTS, *COUNTS])
    renamed = [
        f"--{ours}={taken.pop(theirs)}"
        for theirs, ours in TRAINING_RENAMES.items()
        if theirs in taken
    ]
    return [*renamed, *rest], taken


def apply(
    taken: dict[str, str], recipe: str | None, options: dict[str, Any]
) -> tuple[Config, list[str]]:
    """The config, and a note on each flag whose reading is not plain."""
    counts, notes = {name: _count(name, taken[name]) for name in COUNTS if name in taken}, []
    if "max_steps" in counts:
        if "epochs" in options:
            notes.append("--epochs has no effect beside --max_steps, as in the suite.")
        options = {k: v for k, v in options.items() if k != "epochs"} | {
            "steps": counts["max_steps"]
        }
    config = configure(recipe, options)

    if weights := {ours: taken[theirs] for theirs, ours in COMPONENTS.items() if theirs in taken}:
        config = config.replace(component_weights=config.component_weights | weights)
    if "batch_size" in counts:
        if not TASKS.keys() & set(map(str, config.rewards)):
            raise UsageError(
                "Tools differ on what --batch-size counts. Give --prompts-per-step instead."
            )
        completions = counts["batch_size"] * config.gradient_accumulation_steps
        prompts, spare = divmod(completions, config.group_size)
        if spare:
            raise UsageError(
                f"--batch_size and accumulation give {completions} completions a step, which is "
                f"no whole number of groups of {config.group_size}. Change one, or --group-size."
            )
        config = config.replace(prompts_per_step=prompts, gradient_accumulation_steps=1)
        notes.append(
            f"--batch_size counts completions. With accumulation a step has {completions}: "
            f"{prompts} prompts x {config.group_size}."
        )
    if "max_seq_length" in counts:
        if (room := counts["max_seq_length"] - config.max_completion_length) < 1:
            raise UsageError(
                f"--max_seq_length leaves no room beside {config.max_completion_length} completion "
                "tokens. Raise it, or lower --max-completion-length."
            )
        config = config.replace(max_prompt_length=room)
        notes.append(f"--max_seq_length leaves {room} tokens for a prompt, beside its completion.")
    return config, notes


def for_eval(argv: Sequence[str]) -> list[str]:
    kept = [word for word in argv if option_name(word) != "__produce_statistics"]
    if len(kept) < len(argv):
        print("--produce-statistics has no effect: statistics are always given.", file=sys.stderr)
    rest, taken = _take(kept, [*EVAL_RENAMES, *PORTS])
    if not any("architect" in word for word in rest) and taken.keys() & set(AUXILIARY):
        print("--auxiliary has no effect: only the architect task has one.", file=sys.stderr)
        taken = {name: value for name, value in taken.items() if name not in AUXILIARY}
    # The suite calls whatever a local server serves LOCAL_0, LOCAL_1 and so on.
    named = {name: value for name, value in taken.items() if not re.fullmatch(r"LOCAL_\d+", value)}
    return [
        *(f"--{ours}={named[theirs]}" for theirs, ours in EVAL_RENAMES.items() if theirs in named),
        *(
            f"--{ours}=http://127.0.0.1:{_count(theirs, taken[theirs])}/v1"
            for theirs, ours in PORTS.items()
            if theirs in taken
        ),
        *rest,
    ]


def _take(argv: Sequence[str], names: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """The other words, and the values of the flags with these names."""
    rest, taken, words = [], {}, iter(argv)
    for word in words:
        spelling, equals, value = word.partition("=")
        if word == "--":
            rest += [word, *words]
        elif spelling.startswith("--") and (name := option_name(spelling[2:])) in names:
            if (given := value if equals else next(words, None)) is None:
                raise UsageError(f"{spelling} needs a value.")
            taken[name] = given
        else:
            rest.append(word)
    return rest, taken


def _count(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise UsageError(f"--{name} cannot be {text!r}. Give a whole number above 0.")
    return int(text)
