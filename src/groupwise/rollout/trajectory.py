"""A `Trajectory`: the model calls of one reply or episode, and how they become a `Completion`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from groupwise.types import FORCED, Branch, Completion, ModelInput, ModelOutput, TokenMask


class ModelCall(NamedTuple):
    input: ModelInput
    output: ModelOutput


@dataclass(frozen=True)
class Trajectory:
    """One reply is a trajectory of one call."""

    calls: Sequence[ModelCall]

    def completion(self, prompt: ModelInput, policy_version: int) -> Completion:
        """The view that rewards and the learner take, in a group whose prompt is `prompt`.

        A call that extends an earlier one merges with it, and the tokens between their outputs
        are masked. Any other call starts a branch. It has no text yet.
        """
        paths: list[_Path] = []
        for call in self.calls:
            extended = [path for path in paths if _extends(call.input, path.whole)]
            if extended:
                path = max(extended, key=lambda path: len(path.whole))
            else:
                paths.append(path := _Path.opened_by(call.input, prompt))
            path.take(call)

        logprobs = tuple(value for path in paths for value in path.logprobs)
        masks = tuple(mask for path in paths for mask in path.allowed)
        branches = tuple(Branch(path.root, len(path.mask)) for path in paths)
        is_one_sequence = [branch.prompt for branch in branches] in ([], [prompt])
        return Completion(
            ids=tuple(token for path in paths for token in path.whole.ids[len(path.root) :]),
            logprobs=logprobs,
            loss_mask=tuple(trains for path in paths for trains in path.mask),
            finish_reason=self.calls[-1].output.finish_reason if self.calls else "stop",
            policy_version=policy_version,
            sampler_logprobs=logprobs if any(c.output.is_served for c in self.calls) else None,
            branches=() if is_one_sequence else branches,
            masks=masks if any(call.output.masks for call in self.calls) else (),
        )


@dataclass
class _Path:
    """Calls that extend one another. Its lists have an entry for each token after `root`."""

    root: ModelInput
    whole: ModelInput
    logprobs: list[float] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    allowed: list[TokenMask | None] = field(default_factory=list)

    @classmethod
    def opened_by(cls, input: ModelInput, prompt: ModelInput) -> "_Path":
        """It grows from the group's prompt if it can, so that the two are computed together."""
        root = prompt if _extends(input, prompt) else input
        return cls(root, root)

    def take(self, call: ModelCall) -> None:
        given, output = len(call.input) - len(self.whole), call.output
        self.logprobs += [0.0] * given + list(output.logprobs)
        allowed = output.masks or (None,) * len(output.ids)
        self.mask += [False] * given + [mask != FORCED for mask in allowed]
        self.allowed += [None] * given + list(allowed)
        self.whole = call.input.extended(output.ids)


def _extends(input: ModelInput, earlier: ModelInput) -> bool:
    """By text alone: a completion's tokens cannot stand for media."""
    return input.media == earlier.media and input.ids[: len(earlier)] == earlier.ids
