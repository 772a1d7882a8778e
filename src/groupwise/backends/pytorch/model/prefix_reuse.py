"""Lets the learner go on from the sampler's pass over the prefix that a step's prompts share."""

import torch

from groupwise.backends.common.packing import Segment
from groupwise.backends.pytorch.model.packed import Context, context_of
from groupwise.backends.pytorch.model.policy import Policy


class PrefixReuse:
    """Holds one pass with its graph, for as long as what trains stays as it was."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._held: tuple[Segment, Context] | None = None
        self._stamp: list[float] = []

    def compute(self, prefix: Segment) -> Context:
        """Run the prefix as the learner would, and hold on to it."""
        with torch.inference_mode(False), torch.enable_grad():
            computed = context_of(self._policy, [prefix], {})
        self._held, self._stamp = (prefix, computed), self._current_stamp()
        return computed

    def take(self) -> tuple[Segment | None, Context]:
        """The pass if it is still good, once: a graph goes backward only once."""
        held, self._held = self._held, None
        return held if held and self._stamp == self._current_stamp() else (None, {})

    def drop(self) -> None:
        self._held = None

    def _current_stamp(self) -> list[float]:
        """The model's owner may write to what trains. Through `.data`, only the norm shows it."""
        weights = list(self._policy.trainable.values())
        norm = float(torch.nn.utils.get_total_norm([weight.detach() for weight in weights]))
        return [norm, *(weight._version for weight in weights)]
