"""The options of the commands that only run a model, which may be a run's."""

from pathlib import Path
from typing import Any

from groupwise.config import (
    Config,
    ModelOptions,
    PromptOptions,
    RewardOptions,
    SamplingOptions,
    ScaleOptions,
    TagOptions,
)
from groupwise.errors import UsageError
from groupwise.export.manifest import folder_config, is_export
from groupwise.runs.folder import Run, is_run, result_name
from groupwise.tasks.suite import SERVER_OPTIONS, TASK_OPTIONS

GRADING = (*RewardOptions.model_fields, *TagOptions.model_fields, *TASK_OPTIONS, *SERVER_OPTIONS)
SAMPLING = (
    *ModelOptions.model_fields,
    *PromptOptions.model_fields,
    *SamplingOptions.model_fields,
    "memory_limit",
)
SAMPLING_HELP = {
    "model": "A run's folder or its best/, whose prompt settings become the defaults; a Hub name; "
    "or a folder.",
    "max_completion_length": "The most tokens in an answer. Default: as in a run's evaluations.",
}


def run_of(model: str | None) -> Run | None:
    """The run that `model` names, by its folder or its best/."""
    folder = Path(model or "").expanduser()
    run = Run(folder.parent if folder.name == "best" and not is_run(folder) else folder)
    return run if model and is_run(run.path) else None


def sampling_config(options: dict[str, Any], *, greedy: bool) -> Config:
    """The command line over a run's own settings, if `model` names a run or its export."""
    options, base = dict(options), Config()
    if "max_completion_length" in options:
        options["eval_max_completion_length"] = options["max_completion_length"]
    if "rewards" in options:
        options = defaults("reward_weights", *TASK_OPTIONS) | options
    if run := run_of(options.get("model")):
        kind = result_name(run.config)
        whole = Path(options.pop("model")).expanduser() == run.path
        result = getattr(run, kind) if whole else run.best
        # Where and how it was trained has no bearing on running it now.
        here = defaults("device", "dtype", "memory_limit", "tuning", "sandbox", "api_key_env")
        here |= defaults(*ScaleOptions.model_fields)
        if run.config.quantization == "none":
            here |= defaults("backend")
        base = run.config.replace(**{kind: result}, tokenizer=result, **here)
    elif is_export(options.get("model")):
        base = folder_config(Path(options.pop("model")).expanduser())
    config = base.replace(**({"temperature": 0} if greedy else {}) | options)
    if config.temperature == 0 and {"top_k", "top_p"} & options.keys():
        raise UsageError("--top-k and --top-p do nothing when greedy. Give --temperature too.")
    return config


def defaults(*names: str) -> dict[str, Any]:
    return {name: Config.model_fields[name].default for name in names}
