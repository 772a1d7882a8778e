"""The flags of the Metaskepsis maths suite's training and benchmark scripts."""

import re
import sys
from collections.abc import Sequence

from pydantic import NonNegativeFloat, TypeAdapter

from groupwise.compat.dialect import COUNT, Dialect, Plan, Reading, limit_prompts
from groupwise.compat.flags import take_flags
from groupwise.errors import UsageError
from groupwise.tasks.math import TASKS

RENAMES = {
    "dataset": "data",
    "dropout": "lora_dropout",
    "eval_steps": "eval_every",
    "lora_r": "lora_rank",
    "max_steps": "steps",
    "save_steps": "save_every",
}
COMPONENTS = {"correctness_weight": "correct", "clarity_weight": "clarity", "step_weight": "steps"}

EVAL_RENAMES = {
    "main": "model",
    "auxiliary": "auxiliary_model",
    "dataset": "data",
    "best_of": "samples",
}
AUXILIARY = ("auxiliary", "auxiliary_port")
PORTS = {"main_port": "url", "auxiliary_port": "auxiliary_url"}

_WEIGHT: TypeAdapter[float] = TypeAdapter(NonNegativeFloat)


def _translate(reading: Reading) -> Plan:
    weights = {
        ours: reading.get(name, _WEIGHT) for name, ours in COMPONENTS.items() if name in reading
    }
    reading.revise(component_weights=reading.config().component_weights | weights)
    if "batch_size" in reading:
        _count_completions(reading)
    limit_prompts(reading)
    return reading.plan()


def _count_completions(reading: Reading) -> None:
    config, spelling = reading.config(), reading.spelling("batch_size")
    if not TASKS.keys() & set(map(str, config.rewards)):
        raise UsageError(
            f"Tools differ on what {spelling} counts. Give --prompts-per-step instead."
        )
    completions = reading.get("batch_size", COUNT) * config.gradient_accumulation_steps
    prompts, spare = divmod(completions, config.group_size)
    if spare:
        raise UsageError(
            f"{spelling} and accumulation give {completions} completions a step, which is no "
            f"whole number of groups of {config.group_size}. Change one, or --group-size."
        )
    reading.set("batch_size", prompts_per_step=prompts)
    reading.revise(gradient_accumulation_steps=1)
    reading.note(
        f"{spelling} counts completions. With accumulation a step has {completions}: "
        f"{prompts} prompts x {config.group_size}."
    )


DIALECT = Dialect(
    "the maths suite", _translate, ("batch_size", "max_seq_length", *COMPONENTS), RENAMES
)


def for_eval(argv: Sequence[str]) -> list[str]:
    """A benchmark's command line in the words of `groupwise eval`."""
    rest, taken = take_flags(argv, [*EVAL_RENAMES, *PORTS], switches=["produce_statistics"])
    if "produce_statistics" in taken:
        print("--produce-statistics has no effect: statistics are always given.", file=sys.stderr)
    if not any("architect" in word for word in rest) and taken.keys() & set(AUXILIARY):
        print("--auxiliary has no effect: only the architect task has one.", file=sys.stderr)
        taken = {name: value for name, value in taken.items() if name not in AUXILIARY}
    # The suite calls whatever a local server serves LOCAL_0, LOCAL_1 and so on.
    named = {name: value for name, value in taken.items() if not re.fullmatch(r"LOCAL_\d+", value)}
    return [
        *(f"--{ours}={named[theirs]}" for theirs, ours in EVAL_RENAMES.items() if theirs in named),
        *(
            f"--{ours}=http://127.0.0.1:{_port(theirs, taken[theirs])}/v1"
            for theirs, ours in PORTS.items()
            if theirs in taken
        ),
        *rest,
    ]


def _port(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 2**16):
        raise UsageError(f"--{name.replace('_', '-')} cannot be {text!r}. Give a port's number.")
    return int(text)
