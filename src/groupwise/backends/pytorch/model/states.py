"""What each of a model's layers remembers of the tokens before it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class CacheShape:
    """A layer's keys and values for one token."""

    heads: int
    key_dim: int
    value_dim: int


class Recurrent(NamedTuple):
    """Names a state whose size does not grow with the sequence."""

    layer: int
    kind: Literal["convolution", "delta_rule"]


State = int | Recurrent
"""A layer's number alone names its keys and values."""


@dataclass(frozen=True)
class States:
    """Found by running the model on two tokens."""

    caches: Mapping[int, CacheShape] = field(default_factory=dict)
    """For the layers that compute keys and values."""
    lenders: Mapping[int, int] = field(default_factory=dict)
    """For those that attend to an earlier layer's instead, that layer."""
    recurrent: Mapping[Recurrent, Tensor] = field(default_factory=dict)
    """Each as it is before the first token."""
    last: State | None = None
    """Once a pass has this one, nothing more of a prompt is needed."""

    @property
    def last_layer(self) -> int:
        return self.last.layer if isinstance(self.last, Recurrent) else self.last or 0

    @property
    def cached_per_token(self) -> int:
        return sum(each.heads * (each.key_dim + each.value_dim) for each in self.caches.values())

    @property
    def recurrent_bytes(self) -> int:
        return sum(state.nbytes for state in self.recurrent.values())
