"""All that decides how a run goes on, beside the learner's tensors. Logs are only output."""

import base64
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from pydantic import TypeAdapter

from groupwise.algorithm.collapse import RewardTrend
from groupwise.data.curriculum import Cursor
from groupwise.rewards.protocol import Context
from groupwise.system.images import data_url, file_of
from groupwise.training.metrics import BatchMetrics
from groupwise.types import Advantage, Group, Image, Index, Problem, TokenMask

RUNAWAY_STEPS = 3
"""Steps in a row whose KL must be too high to stop a run: one odd token can lift a step's."""


@dataclass(frozen=True)
class Experience:
    """Sampled groups with their advantages, for one update or several."""

    groups: list[Group]
    advantages: list[list[Advantage]]
    dropped: list[int]
    """The numbers of the groups that take no part in the loss, nor in its denominators."""
    metrics: BatchMetrics
    cursor: Cursor = field(default_factory=Cursor)
    """Where the data stood once these groups' problems were drawn."""
    first_logprobs: Mapping[Index, tuple[float, ...]] = field(default_factory=dict)
    """The learner's log-probabilities at its first update on a completion: π_old for later ones."""
    group_rewards: tuple[float, ...] = field(default=(), compare=False)
    """Each graded group's mean reward, with any teacher's term. Only the first update reads it."""


@dataclass(frozen=True)
class Health:
    """What the guards against collapse know of a run."""

    trend: RewardTrend = field(default_factory=RewardTrend)
    skipped_batches: int = 0
    """The latest batches in a row whose gradient was not finite."""
    good_step: int = 0
    """The last step whose weights were seen to be good."""


@dataclass(frozen=True)
class TrainState:
    step: int = 0
    """The updates made so far, over all stages."""
    cursor: Cursor = field(default_factory=Cursor)
    experience: Experience | None = None
    """The last step's, if it is to be learned from again."""
    recent_kl: tuple[float | None, ...] = ()
    """The KL of the last few steps that had one. None is a KL that was not finite."""
    held_out: tuple[tuple[int, float | None], ...] = ()
    """Each evaluation's step and score."""
    health: Health = field(default_factory=Health)

    def after_update(self, kl: float | None = None, skipped: bool = False) -> Self:
        recent = self.recent_kl
        if kl is not None or skipped:
            recent = (*recent, kl if kl is not None and math.isfinite(kl) else None)
        return replace(self, step=self.step + 1, recent_kl=recent[-RUNAWAY_STEPS:])

    def context(self, last_step: int, problems: int) -> Context:
        """What a reward may know of a run of `last_step` steps on that many problems."""
        return Context(self.step, last_step, self.cursor.prompts / problems)


def to_files(state: TrainState) -> dict[str, Any]:
    """Return the contents of a checkpoint's JSON files, by name. See docs/run-folder.md."""
    files: dict[str, Any] = {
        "learner": {"version": state.step},
        "state": {
            "cursor": asdict(state.cursor),
            "recent_kl": state.recent_kl,
            "held_out": state.held_out,
            "health": asdict(state.health),
        },
    }
    if experience := state.experience:
        groups = [asdict(_tokens_only(group)) for group in experience.groups]
        masks: dict[TokenMask, int] = {}  # Most repeat, so a token has only its mask's number.
        for completion in (c for group in groups for c in group["completions"]):
            completion["masks"] = [
                None if mask is None else masks.setdefault(mask, len(masks))
                for mask in completion["masks"]
            ]
        files["batch"] = {
            "groups": groups,
            "masks": [base64.b64encode(zlib.compress(mask)).decode() for mask in masks],
            "advantages": experience.advantages,
            "dropped": experience.dropped,
            "figures": experience.metrics,
            "first_logprobs": list(experience.first_logprobs.items()),
        }
        if images := _take_images(groups):
            files["batch"]["images"] = images
    return files


def _take_images(groups: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Return a data URL for each image's digest, and leave no path in the groups.

    By the time of a resume the data may have moved, and a temporary file has gone.
    """
    images = {Image(**image) for image in _images(groups)}
    for image in _images(groups):
        image["source"] = ""
    for group in groups:
        del group["problem"]["images"]
        if not group["media"]:
            del group["media"]
    return dict(sorted((image.digest, data_url(file_of(image))) for image in images))


def _images(groups: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for group in groups:
        branches = (branch for c in group["completions"] for branch in c.get("branches", ()))
        for prompt in (group, *(prompt for prompt, _ in branches)):
            yield from (media["image"] for media in prompt.get("media", ()))


def _tokens_only(group: Group) -> Group:
    """Drop the row and the environments, which JSON may not hold and the learner never reads."""
    completions = tuple(replace(completion, transcript=None) for completion in group.completions)
    return replace(group, problem=Problem(""), completions=completions)


def from_files(files: Mapping[str, Any]) -> TrainState:
    """The inverse of `to_files`. With no files, it returns the state that a run starts in."""
    if not files:
        return TrainState()
    saved, batch = files["state"], files.get("batch")
    cursor = TypeAdapter(Cursor).validate_python(saved["cursor"])
    return TrainState(
        step=files["learner"]["version"],
        cursor=cursor,
        experience=_experience(batch, cursor) if batch else None,
        recent_kl=tuple(saved["recent_kl"]),
        held_out=tuple(map(tuple, saved["held_out"])),
        health=TypeAdapter(Health).validate_python(saved.get("health", {})),
    )


def _experience(batch: Mapping[str, Any], cursor: Cursor) -> Experience:
    masks = [zlib.decompress(base64.b64decode(text)) for text in batch.get("masks", ())]

    def with_masks(completion: dict[str, Any]) -> dict[str, Any]:
        numbers = completion.get("masks", ())
        return completion | {"masks": [None if n is None else masks[n] for n in numbers]}

    groups = [g | {"completions": list(map(with_masks, g["completions"]))} for g in batch["groups"]]
    for image in _images(groups):
        image["source"] = batch["images"][image["digest"]]
    return Experience(
        groups=TypeAdapter(list[Group]).validate_python(groups),
        advantages=TypeAdapter(list[list[Advantage]]).validate_python(batch["advantages"]),
        dropped=batch["dropped"],
        metrics=batch["figures"],
        cursor=cursor,
        first_logprobs={(at[0], at[1]): tuple(values) for at, values in batch["first_logprobs"]},
    )
