"""All that decides how a run goes on, beside the learner's tensors. Logs are only output."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from groupwise.data.curriculum import ALL, Cursor
from groupwise.runs.evidence import Record, held_out_score
from groupwise.training.metrics import BatchMetrics
from groupwise.types import Advantage, Group, Index, Problem

RUNAWAY_STEPS = 3
"""One token that the reference finds very unlikely can lift a single step's KL."""


@dataclass(frozen=True)
class Batch:
    """Scored groups, ready for one update or several."""

    groups: list[Group]
    advantages: list[list[Advantage]]
    dropped: list[int]
    """The groups that take no part in the loss, nor in its denominators."""
    metrics: BatchMetrics
    cursor: Cursor = field(default_factory=Cursor)
    """Where the data stood once it was drawn."""
    first_logprobs: Mapping[Index, tuple[float, ...]] = field(default_factory=dict)
    """The learner's own, from its first update on a completion. Later ratios start from these."""


@dataclass(frozen=True)
class TrainState:
    step: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    batch: Batch | None = None
    """One that has updates left."""
    recent_kl: tuple[float | None, ...] = ()
    """Of the last few steps that had one. None is a KL that was not finite."""
    held_out: tuple[tuple[int, float | None], ...] = ()
    """Each evaluation's step and score."""

    def after_update(self, kl: float | None, skipped: bool) -> "TrainState":
        recent = self.recent_kl
        if kl is not None or skipped:
            recent = (*recent, kl if kl is not None and math.isfinite(kl) else None)
        return replace(self, step=self.step + 1, recent_kl=recent[-RUNAWAY_STEPS:])

    def after_evaluation(self, score: float | None) -> "TrainState":
        return replace(self, held_out=(*self.held_out, (self.step, score)))


def to_files(state: TrainState) -> dict[str, Any]:
    """The contents of a checkpoint's JSON files, by name. docs/runs.md gives the format."""
    rest = {
        "cursor": asdict(state.cursor),
        "recent_kl": state.recent_kl,
        "held_out": state.held_out,
    }
    files: dict[str, Any] = {"learner": {"version": state.step}, "state": rest}
    if batch := state.batch:
        files["batch"] = {
            "groups": [asdict(_bare(group)) for group in batch.groups],
            "advantages": batch.advantages,
            "dropped": batch.dropped,
            "figures": batch.metrics,
            "first_logprobs": list(batch.first_logprobs.items()),
        }
    return files


def _bare(group: Group) -> Group:
    """A row or an environment could hold anything, and the learner reads neither."""
    completions = tuple(replace(each, transcript=None) for each in group.completions)
    return replace(group, problem=Problem(""), completions=completions)


def from_files(
    files: Mapping[str, Any],
    metrics: Sequence[Record],
    evaluations: Sequence[Record],
    groups_per_step: int,
) -> TrainState:
    """The logs are read only for a checkpoint from before there was a state.json."""
    if "state" in files:
        saved = files["state"]
        state = TrainState(
            step=files["learner"]["version"],
            cursor=TypeAdapter(Cursor).validate_python(saved["cursor"]),
            recent_kl=tuple(saved["recent_kl"]),
            held_out=tuple(map(tuple, saved["held_out"])),
        )
    else:
        state = _replayed(metrics, evaluations, groups_per_step)
    return replace(state, batch=_batch(files["batch"], state.cursor)) if "batch" in files else state


def _replayed(
    metrics: Sequence[Record], evaluations: Sequence[Record], groups_per_step: int
) -> TrainState:
    state, cursor = TrainState(), Cursor()
    for row in metrics:
        state = state.after_update(row["kl"], row["skipped"])
        prompts, stage = row.get("prompts", state.step * groups_per_step), row.get("stage", 1) - 1
        accuracies = cursor.accuracies if stage == cursor.stage else ()
        cursor = Cursor(prompts, stage, row.get("drawn", {ALL: prompts}), accuracies)
        cursor = cursor.after_batch(None if row.get("reused") else row["accuracy"])
    held_out = tuple((row["step"], held_out_score(row)) for row in evaluations)
    return replace(state, cursor=cursor, held_out=held_out)


def _batch(saved: Mapping[str, Any], cursor: Cursor) -> Batch:
    groups = TypeAdapter(list[Group]).validate_python(saved["groups"])
    advantages = TypeAdapter(list[list[Advantage]]).validate_python(saved["advantages"])
    first = {(at[0], at[1]): tuple(values) for at, values in saved.get("first_logprobs", ())}
    if "first_logprobs" not in saved:  # Older checkpoints wrote them over the sampler's.
        first = {
            (number, index): each.logprobs
            for number, group in enumerate(groups)
            for index, each in enumerate(group.completions)
            if each.logprobs != each.sampler_logprobs
        }
    return Batch(groups, advantages, saved["dropped"], saved["figures"], cursor, first)
