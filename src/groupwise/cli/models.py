"""The options of the commands that only run a model, which may be a run's."""

from typing import Any

from groupwise.config import (
    Config,
    ModelOptions,
    PromptOptions,
    RewardOptions,
    SamplingOptions,
    TagOptions,
    Trait,
    defaults,
    options_with,
)
from groupwise.errors import UsageError
from groupwise.runs.folder import Run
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
    "memory_limit",
)
SAMPLING_HELP = {
    "model": "A run, a folder in one or an export, whose prompt settings become the defaults; a "
    "Hub name; or a model's or an adapter's folder.",
    "max_completion_length": "The most tokens in an answer. Default: as in a run's evaluations.",
}


def run_of(model: str | None) -> Run | None:
    return resolve(model).run if model else None


def sampling_config(options: dict[str, Any], *, greedy: bool) -> Config:
    """The command line over a run's own settings, if `model` names a run or its export."""
    options, base = dict(options), Config()
    if "max_completion_length" in options:
        options["eval_max_completion_length"] = options["max_completion_length"]
    if "rewards" in options:
        options = defaults("reward_weights", *TASK_OPTIONS) | options
    if options.get("model"):
        named = resolve(options.pop("model"))
        if named.run:
            trained = named.run.config
            here = defaults(*options_with(Trait.MACHINE), "tuning")
            if trained.quantization == "none":
                here |= defaults("backend")
            base = trained.replace(**named.result(), **here)
        else:
            base = Config(**dict(named.spec()))
    config = base.replace(**({"temperature": 0} if greedy else {}) | options)
    if config.temperature == 0 and {"top_k", "top_p"} & options.keys():
        raise UsageError("--top-k and --top-p do nothing when greedy. Give --temperature too.")
    return config
