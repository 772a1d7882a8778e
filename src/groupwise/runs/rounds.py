"""`train --model RUN`: the options with which a run goes on from an earlier one."""

import os
from contextlib import suppress
from typing import Any

from groupwise.config import Config, EpisodeOptions, Trait, options_with
from groupwise.config.presets import overridden
from groupwise.config.recipe import IN_MEMORY
from groupwise.data.columns import MISSING, lookup
from groupwise.data.sources import HELD_OUT_SPLITS, open_source
from groupwise.data.splits import HELD_OUT_ROWS, are_kept_rows
from groupwise.errors import UsageError
from groupwise.runs import lineage, trust
from groupwise.runs.folder import RunFolder
from groupwise.runs.resolve import Resolved, resolve
from groupwise.runs.resuming import resumed_run
from groupwise.runs.settings import GRADING, READING, replaced_by_rewards, run_of

_JOB = (
    *dict.fromkeys((*options_with(Trait.EXPORTED), *EpisodeOptions.model_fields, *GRADING)),
    *("metric", "eval_sets", "eval_size", "eval_preset", "eval_samples"),
)
INHERITED = tuple(name for name in _JOB if name not in options_with(Trait.MACHINE))
"""How the model is prompted and graded. How it learns is chosen afresh for each round."""


def as_next_round(config: Config, *, is_trusted: bool) -> Config:
    """If `model` names a run, return `config` over that run's weights, job and held-out problems.

    Code and servers that come from the run need consent, which `is_trusted` gives.
    """
    named = resolve(config.model) if isinstance(config.model, str) else Resolved("")
    if not named.run or os.path.basename(os.path.normpath(named.name)) == "model":
        if is_trusted:
            raise UsageError("trust is for a run that is given as model. Leave it out.")
        _require_start(config)
        return config
    run, earlier, given = named.run, named.run.config, _given(config)
    if given.pop("adapter", None):
        raise UsageError(f"{named.name} is a run, and brings its own weights. Leave adapter unset.")
    del given["model"]

    job = {n: v for n, v in _job(earlier, given).items() if n not in run.record["chosen"]}
    options = {"model": earlier.model} | named.result() | job | _data(earlier, given)
    options |= {
        name: getattr(earlier, name) for name in earlier.differing("tuning", "lora_experts")
    }
    options = overridden(options, given)
    options = _held_out(run, options) | options
    for name in (name for name in options if name not in given and IN_MEMORY in str(options[name])):
        remedy = f"that model again, and {options.get('adapter')} as adapter"
        raise UsageError(
            f"The run in {run.path} was given its {name} in Python. Give "
            f"{remedy if name == 'model' else f'{name} again'}."
        )
    config = Config(**options).with_auto_dtype(config.auto_dtype)
    own = trust.references(given)
    brought = {*trust.all_references(earlier)} & {*trust.all_references(config)}
    trust.require(run, sorted(brought.difference(own), key=str), trust=is_trusted)
    return config


def describe_start(config: Config) -> str:
    """Say which run's weights training starts from, and what it shares with that run."""
    weights = config.adapter or config.model
    if not (run := run_of(weights)) or not (line := lineage.of_name(weights)).links:
        return ""
    earlier = run.config
    shared = [n for n in earlier.differing(*INHERITED) if getattr(earlier, n) == getattr(config, n)]
    if are_kept_rows(config.eval_data):
        shared.append("held-out problems")
    return line.name + f", with its {', '.join(shared)}" * bool(shared)


def _given(config: Config) -> dict[str, Any]:
    """Return the options that the user has set. A resume's places in the earlier run are not."""
    given = {name: getattr(config, name) for name in config.model_fields_set}
    home = (resumed := resumed_run(config)) and _start_folder(resumed.config)
    for name in ("adapter", "tokenizer", "eval_data"):  # A saved recipe has these even as null.
        place = given.get(name)
        if place is None or (isinstance(place, str) and os.path.dirname(place) == home):
            given.pop(name, None)
    return given


def _job(earlier: Config, given: dict[str, Any]) -> dict[str, Any]:
    stale = replaced_by_rewards(given)
    if earlier.quantization == "none":  # Otherwise the back end decides how the base is rounded.
        stale.add("backend")
    if earlier.teacher is not None and not any(earlier.reward_weights or [1]):
        stale.add("reward_weights")
    return {name: getattr(earlier, name) for name in earlier.differing(*{*INHERITED} - stale)}


def _data(earlier: Config, given: dict[str, Any]) -> dict[str, Any]:
    """Return the earlier run's data or, beside new data, its names for columns if they fit."""
    source = given.get("data", given.get("sft_data") if given.get("steps") == 0 else None)
    if source is None:
        names = earlier.differing("data", "train_split", *READING)
        return {name: getattr(earlier, name) for name in names}
    if not (earlier.columns and isinstance(source, str) and os.path.exists(source)):
        return {}
    reading = Config(data_encoding=given.get("data_encoding", "utf-8"))
    with suppress(UsageError, StopIteration):  # Reading the data will say what is wrong with it.
        _, row = next(iter(next(iter(open_source(source, reading).values()))()))
        if all(lookup(row, name) is not MISSING for name in earlier.columns.values()):
            return {"columns": earlier.columns}
    return {}


def _held_out(run: RunFolder, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options by which the run's held-out problems judge, unless others are given."""
    if any(options.get(name) is not None for name in ("eval_data", "eval_split", "holdout")):
        return {}
    earlier, data = run.config, options.get("data")
    is_new = not (
        data is None or data is earlier.data or (isinstance(data, str) and data == earlier.data)
    )
    if is_new and _has_held_out_split(data, options):
        return {}
    if (saved := run.path / HELD_OUT_ROWS).is_file():
        return {"eval_data": saved}
    records = run.evaluation_records
    if not records or len(records[0].sets) < len(earlier.eval_sets):  # Then one of those judged.
        return {}
    if earlier.eval_data is not None or earlier.data == IN_MEMORY:
        return {"eval_data": earlier.eval_data or IN_MEMORY, "eval_split": earlier.eval_split}
    if earlier.eval_split or _has_held_out_split(earlier.data, options):
        return {"eval_data": earlier.data, "eval_split": earlier.eval_split}
    raise UsageError(
        f"The run in {run.path} has no {HELD_OUT_ROWS}, so its held-out problems cannot judge this "
        "one. Give eval_data."
    )


def _has_held_out_split(data: Any, options: dict[str, Any]) -> bool:
    reading = {name: options[name] for name in ("train_split", "columns") if name in options}
    return not open_source(data, Config(**reading)).keys().isdisjoint(HELD_OUT_SPLITS)


def _start_folder(config: Config) -> str | None:
    """Return the folder that has the weights which a run starts from, if it has them as runs do."""
    weights = config.adapter or config.model
    is_result = isinstance(weights, str) and os.path.isabs(weights)
    is_result = is_result and os.path.basename(weights) in ("adapter", "model", "best")
    return os.path.dirname(weights) if is_result else None


def _require_start(config: Config) -> None:
    """Refuse to resume a later round whose earlier run has gone."""
    run, home = resumed_run(config), _start_folder(config)
    if run and home and not os.path.exists(home) and lineage.start_of(run).links:
        raise UsageError(
            f"The run in {run.path} went on from {home}, which is no longer there. To resume it, "
            "give that run's new place as --model."
        )
