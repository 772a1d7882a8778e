"""Whether a command continues the run in a folder, and what it changes about it."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from groupwise.config import Config, Trait, options_with
from groupwise.config.recipe import as_recipe
from groupwise.data.ambiguity import tolerated
from groupwise.data.run_data import RunData
from groupwise.errors import UsageError
from groupwise.runs import migrations
from groupwise.runs.folder import RunFolder, is_run
from groupwise.runs.identity import DataDigest, code_digest, placeless, reward_code

Changes = dict[str, list[Any]]
"""Each option's old and new value."""

_RECORDED = {
    *("judge_url", "judge_max_length", "auxiliary_url", "mcp_server", "sandbox"),
    *("tool_timeout", "reward_timeout", "importance_cap", "overlap_sampling"),
}
"""Options that a resume must be free to change, though the rewards or the loss may then differ."""
_REWARD_SCALE = (
    *("reward_weights", "component_weights", "teacher_weight", "judge_max_length"),
    *("temperature", "top_k", "top_p", "max_completion_length", "tool_timeout"),
)
"""The options that a resume may change, and that move the reward which a given policy earns."""


def reward_scale(config: Config) -> str:
    """Return a digest that changes if a resume puts the training rewards on another scale."""
    options = [getattr(config, name) for name in _REWARD_SCALE]
    # A function from an importable file is resumed by that file's name, so it is known by the file.
    files = reward_code(config)
    code = [
        file or code_digest(reward) for file, reward in zip(files, config.rewards, strict=False)
    ]
    scale = json.dumps([options, code, files[len(code) :]], sort_keys=True)
    return hashlib.sha256(scale.encode()).hexdigest()[:12]


def resumed_run(config: Config) -> RunFolder | None:
    """Return the run that `config` continues, if it continues one."""
    if config.resume and config.output and is_run(path := Path(config.output).expanduser()):
        return RunFolder(path)
    return None


def as_begun(config: Config) -> Config:
    """A run goes on with the number type, the defaults and the choices that it began with."""
    if not (run := resumed_run(config)):
        return config
    config = migrations.resumed_config(config, run)
    if (run.path / "config.yaml").is_file():  # A run that was stopped as it began has none.
        settled = {*options_with(Trait.CHOSEN), "sft_replay"}
        settled -= {"steps"} if config.epochs else set()
        settled -= set() if "sft_steps" in run.record["chosen"] else {"sft_steps"}
        began = run.config
        config = config.replace(**{n: getattr(began, n) for n in filter(config.leaves, settled)})
    return config.with_auto_dtype(run.record["dtype"])


def data_checks(config: Config) -> AbstractContextManager[None]:
    """Return the context to read a run's data in. What the run once accepted, it still does."""
    run = resumed_run(config)
    return tolerated() if run and run.record["rows_as_given"] else nullcontext()


def recorded_warm_up(config: Config, run: RunFolder) -> dict[str, Any]:
    """Return the options that hold a resumed run to the length of warm-up that it began with.

    `sft_epochs` counts the usable demonstrations, which another release may count otherwise.
    """
    steps = run.record["sft_steps"] if config.has_warm_up and is_run(run.path) else 0
    return {"sft_steps": steps, "sft_epochs": None} if steps else {}


def check_same_options(
    run: RunFolder, config: Config, files: Mapping[str, str], step: int
) -> Changes:
    """Refuse options that make another run. Returns the changes that bear on learning."""
    record, old = run.record, run.config
    before, now = placeless(as_recipe(old)), placeless(as_recipe(config))
    free, tunable = set(options_with(Trait.RESUMABLE)), set(options_with(Trait.TUNABLE))
    free, tunable = free - _RECORDED, tunable | _RECORDED
    if before["quantization"] != "none" and "mlx" in (before["backend"], now["backend"]):
        free -= {"backend"}  # Each quantises in its own way, so the base would change.
    rl_updates = max(0, step - record["sft_steps"])
    if config.has_warm_up and rl_updates and config.uses_reference and not old.uses_reference:
        raise UsageError(
            f"The run in {run.path} kept no copy of its warmed-up model, so it has no reference "
            "for a KL. Leave beta and max_kl unset."
        )
    if old.teacher_url and config.teacher_url:  # Its server may have moved.
        tunable |= {"teacher"}
    if rl_updates % old.updates_per_batch:  # The batch in hand was sampled at the old one.
        tunable -= {"temperature"}
    if config.adapter:  # Whatever the options said, the adapter decided.
        free |= {"lora_rank", "lora_alpha", "lora_layers", "lora_targets"}
    known = record["files"].keys() & files.keys()
    for name in sorted(name for name in known if record["files"][name] != files[name]):
        raise UsageError(
            f"{name} {getattr(config, name)} is not the one that the run in {run.path} began with: "
            "its files differ. Give the original, or start a new run with another --output."
        )

    changes = {n: [before[n], now[n]] for n in now.keys() - free - known if before[n] != now[n]}
    if fixed := sorted(changes.keys() - tunable):
        differences = "; ".join(f"{n} was {before[n]!r} and is now {now[n]!r}" for n in fixed)
        raise UsageError(
            f"This is not the run in {run.path}: {differences}. Resume with the same options, or "
            "start a new run with another --output."
        )
    for folder in _replaced_folders(old, config, known):
        raise UsageError(
            f"The run in {run.path} began with the model in {folder}. Give that one, or start a "
            "new run with another --output."
        )
    if old.answer_budget != config.answer_budget and run.evaluations:
        raise UsageError(
            f"The run in {run.path} evaluates with {old.answer_budget} tokens, and another number "
            f"would bias its verdict. Add eval_max_completion_length={old.answer_budget}."
        )
    return dict(sorted(changes.items()))


def _replaced_folders(old: Config, new: Config, checked: Collection[str]) -> Iterator[str]:
    """Yield each model folder that no digest covers, if it is still there but another is given."""
    names = ("teacher", "judge_model", "auxiliary_model", "embedding_model")
    pairs = [(getattr(old, name), getattr(new, name)) for name in names if name not in checked]
    pairs += zip(old.rewards, new.rewards, strict=True)
    for before, now in pairs:
        are_there = all(isinstance(path, str) and os.path.isdir(path) for path in (before, now))
        if are_there and not os.path.samefile(before, now):
            yield before


def check_same_data(run: RunFolder, config: Config, data: RunData, digest: DataDigest) -> Changes:
    """Refuse rows that the user has changed. Returns a change if they are only read anew."""
    record = run.record
    digest, changes = migrations.recorded_digest(record, config, data, digest)
    columns = record["columns"]
    changed = [name for name, hashed in columns.items() if digest.columns.get(name) != hashed]
    if changed or record["data_hash"] != digest.problems:
        where = f", in the column{'s' * (len(changed) > 1)} {', '.join(changed)}" * bool(changed)
        raise UsageError(
            f"The data has changed since the run in {run.path} began{where}. Restore it, or start "
            "a new run with another --output."
        )
    return changes
