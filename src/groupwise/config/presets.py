"""Named algorithms and ways to sample. Each is only other defaults for independent options."""

from collections.abc import Mapping
from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {"loss_normalization": "sequence"},
    "dr_grpo": {"advantage_scaling": "none", "loss_normalization": "constant"},
    "dapo": {
        "epsilon_high": 0.28,
        "dynamic_sampling": True,
        "overlong_buffer": 0.2,
        "updates_per_batch": 2,
    },
    "gspo": {
        "ratio_level": "sequence",
        "loss_normalization": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
        "updates_per_batch": 2,
    },
    "cispo": {"surrogate": "cispo", "epsilon_high": 4.0, "updates_per_batch": 2},
    "rloo": {
        "advantage_baseline": "leave_one_out",
        "advantage_scaling": "none",
        "ratio_level": "product",
        "loss_normalization": "sum",
        "kl_penalty": "reward",
    },
    "reinforce_pp": {"advantage_scaling": "centered"},
}
AGENT_PRESET: dict[str, Any] = {"loss_normalization": "sequence"}
"""An agent decides how many calls an episode has, and more must earn it no more weight."""
SAMPLING_PRESETS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "standard": {"temperature": 0.7, "top_k": 50, "top_p": 0.95},
    "liberal": {"temperature": 0.85, "top_k": 2000, "top_p": 1},
}


def preset_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of the algorithm that `options` names, over those of an agent."""
    of_agent = {} if options.get("agent") is None else AGENT_PRESET
    return of_agent | _of_algorithm(options)


def _of_algorithm(options: Mapping[str, Any]) -> dict[str, Any]:
    return PRESETS.get(str(options.get("algorithm")).strip().lower(), {})


def overridden(base: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `options`, less the entries that would clash with them.

    Those are an earlier algorithm's settings, the LoRA shape beside a new adapter, and the other
    way to give a length, as `steps` is to `epochs`.
    """
    stale: set[str] = set()
    if "algorithm" in options and _of_algorithm(options) != _of_algorithm(base):
        stale |= {*_of_algorithm(base), *_of_algorithm(options)}
    if options.get("adapter") is not None:  # It has a shape of its own.
        stale |= {"lora_rank", "lora_alpha", "lora_layers", "lora_targets"}
    for pair in (("steps", "epochs"), ("sft_steps", "sft_epochs")):
        stale |= {rival for given, rival in (pair, pair[::-1]) if options.get(given) is not None}
    return {name: value for name, value in base.items() if name not in stale} | dict(options)
