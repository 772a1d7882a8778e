"""The settings for using a model: its run's or its export's, under those that the caller gives."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from groupwise.config import (
    Config,
    EpisodeOptions,
    ModelOptions,
    PromptOptions,
    RewardOptions,
    SamplingOptions,
    TagOptions,
    TeacherOptions,
    Trait,
    defaults,
    options_with,
)
from groupwise.config.recipe import IN_MEMORY
from groupwise.errors import UsageError, suggestion
from groupwise.runs import trust
from groupwise.runs.folder import RunFolder
from groupwise.runs.paths import with_absolute_paths
from groupwise.runs.resolve import resolve

TASK_OPTIONS = options_with(Trait.TASK)
GRADING = (
    *RewardOptions.model_fields,
    *TagOptions.model_fields,
    *TASK_OPTIONS,
    *options_with(Trait.SERVER),
)
SAMPLING = (
    *ModelOptions.model_fields,
    *PromptOptions.model_fields,
    *SamplingOptions.model_fields,
    *EpisodeOptions.model_fields,
    "memory_limit",
)
READING = ("columns", "data_encoding")
"""The options of all that reads rows."""

_JUDGING = ("judge_model", "judge_url", "judge_max_length", "rubric")
_USED_BY = {
    "judge": _JUDGING,
    "judge_rank": _JUDGING,
    "code_tests": ("program_seconds", "program_memory"),
}
"""What a reward that is named again keeps of a run's settings."""


def model_name(model: Any) -> Any:
    """A run or a path as text. A loaded model stays as it is."""
    model = model.path if isinstance(model, RunFolder) else model
    return os.fspath(model) if isinstance(model, os.PathLike) else model


def run_of(model: Any) -> RunFolder | None:
    return resolve(model).run if model and isinstance(model, str) else None


def as_consent(trust: object) -> bool:
    if not isinstance(trust, bool):
        raise UsageError(f"trust cannot be {trust!r}. Give True or False.")
    return trust


def refuse_others(caller: str, options: Mapping[str, Any], known: Collection[str]) -> None:
    for name in options.keys() - {*known, "environment_factory", "trust"}:
        raise UsageError(f"{caller} has no option {name!r}.{suggestion(name, known)}")


def replaced_by_rewards(given: Mapping[str, Any]) -> set[str]:
    """Return which of a run's options no longer apply, if the caller gives other rewards."""
    if "rewards" not in given:
        return set()
    names = re.findall(r"\w+", str(given["rewards"]))
    used = {option for name in names for option in _USED_BY.get(name, ())}
    return {"reward_weights", "metric", *TASK_OPTIONS} - used


def sampling_config(options: Mapping[str, Any], *, greedy: bool) -> Config:
    """Return `options` over a run's own settings, if `model` names a run or its export.

    Code and servers that come from the run need consent, which the option `trust` gives.
    """
    given, base = dict(options), Config()
    is_trusted = as_consent(given.pop("trust", False))
    if "max_completion_length" in given:
        given["eval_max_completion_length"] = given["max_completion_length"]
    if given.get("environment_factory") is not None:
        given["environment"] = given.pop("environment_factory")
    given = defaults(*replaced_by_rewards(given)) | given
    if given.get("model") and isinstance(given["model"], str):
        named = resolve(given.pop("model"))
        if named.run:
            trained = named.run.config
            here = defaults(*options_with(Trait.MACHINE), "tuning", "eval_sets")
            here |= defaults(*TeacherOptions.model_fields)
            if trained.quantization == "none":
                here |= defaults("backend")
            base = trained.replace(**named.result(), **here)
            if base.model == IN_MEMORY:
                raise UsageError(
                    f"The run in {named.run.path} was given its model in Python. Give that model "
                    "again, with the run's adapter as adapter."
                )
        else:
            base = Config(**dict(named.spec()))
    if base.data is None:  # With no run behind it, these bring their own rewards, as in training.
        bringers = {name: given[name] for name in ("data", "environment") if name in given}
        implied = Config(**bringers)
        base = base.replace(rewards=implied.rewards, data=implied.data)
    config = base.replace(**({"temperature": 0} if greedy else {}) | given)
    if config.temperature == 0 and {"top_k", "top_p"} & given.keys():
        raise UsageError("--top-k and --top-p do nothing when greedy. Give --temperature too.")
    if run := run_of(options.get("model")):
        trust.require(run, _inherited(run, config, given), trust=is_trusted)
    return with_absolute_paths(config)


def _inherited(run: RunFolder, config: Config, given: Collection[str]) -> list[trust.Reference]:
    """Return the code and servers that `config` will use, and that the caller did not name."""
    is_evaluation = "eval_size" in given  # Only an evaluation grades, and it always has a size.
    used = trust.references(dict(config), (*SAMPLING, *(GRADING if is_evaluation else ())))
    # An evaluation may pass on the options of one of the run's held-out sets as its own.
    sets = run.config.eval_sets
    from_sets = [
        reference
        for name, options in sets.items()
        for reference in trust.references(dict(run.config.for_set(name)), options)
    ]
    inherited = [found for found in used if found.option not in given or found in from_sets]
    return inherited if is_evaluation else inherited + trust.task_references(run)
