"""What each operation in the table takes and returns, whichever kernel runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from groupwise.backends.common.scheduler import DuplicateRows, Row

Step = Callable[[], None]
Recorder = Callable[[Step], Step]
"""Runs a step once, and returns a function that repeats it on the same tensors."""

TreeAttention = Callable[[Tensor, Tensor, Tensor, Tensor, float, int | None], Tensor]
"""Takes queries, keys, values, their `tree_places`, the scale and the sliding window."""

TargetLogprobs = Callable[[Tensor, Tensor, float, float | None, float, bool], Tensor]
"""Takes the head's products [rows, vocabulary], targets [rows], the logits' scale and soft cap, the
temperature and `derive`. Returns the targets' log-probabilities [rows] in float32. With `derive`,
it overwrites the products with the result's derivative in them, times temperature / scale."""

Chain = tuple[int, int, int]
"""A run of tokens: its first, its end, and the number of the state that it starts from."""
DeltaTree = Callable[[Sequence[Chain], Tensor, Sequence[Tensor]], tuple[Tensor, Tensor]]


class Matmul(Protocol):
    def __call__(
        self, a: Tensor, b: Tensor, out: Tensor | None = None, *, add: bool = False
    ) -> Tensor:
        """a [rows, inner] times b [inner, columns], in a's type. Either may be a transposed view.

        The product is written to `out` if that is given, or with `add` it is added there.
        """


class AdaptedMatmul(Protocol):
    def __call__(
        self, a: Tensor, b: Tensor, down: Tensor, up: Tensor, scale: float, out: Tensor
    ) -> Tensor:
        """Return narrow = scale * a @ down [rows, rank], and set `out` to a @ b + narrow @ up.

        This is both a LoRA layer and, with the matrices transposed, its input's gradient.
        """


class LinearWeights(NamedTuple):
    """For x, the layer gives stretch * (weight x + up down x) + bias."""

    weight: Tensor
    """[outputs, inputs], contiguous"""
    down: Tensor | None = None
    """[rank, inputs]"""
    up: Tensor | None = None
    """[outputs, rank]"""
    stretch: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True)
class Variant:
    """How one layer's attention differs from the textbook's."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    """[heads]: a logit that takes probability but has no value."""

    def probabilities(self, scores: Tensor, bias: Tensor) -> Tensor:
        """Return the softmax of float32 `scores` [batch, heads, queries, keys] plus `bias`."""
        if self.softcap:
            logits = bias + torch.tanh(scores * (self.scale / self.softcap)) * self.softcap
        else:
            logits = torch.add(bias, scores, alpha=self.scale)
        if self.sinks is None:
            return logits.softmax(-1)
        sinks = self.sinks.view(1, -1, 1, 1).expand(*logits.shape[:-1], 1)
        return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]


class Layout(Protocol):
    """For a hybrid model, it is a `RecurrentLayout` too."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant
    ) -> Tensor:
        """Return attention's output [1, tokens, heads, dim] for inputs [1, heads, tokens, dim]."""


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `visible`, else very negative; finite, so that an idle row gives no NaN."""
    hidden = torch.finfo(dtype).min / 2
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, hidden)


def tree_places(past: int, paths: Sequence[Sequence[int]], positions: Sequence[int]) -> Tensor:
    """Return [keys, 2]: each key's position, and the end of the run of tokens that see it.

    `paths` index the tokens, which are in depth-first order and stand at `positions`.
    """
    reach = [0] * len(positions)
    for path in paths:
        for index in path:
            reach[index] = max(reach[index], path[-1] + 1)
    places = zip([*range(past), *positions], [len(positions)] * past + reach, strict=True)
    return torch.tensor(list(places), dtype=torch.int32)


class DecodeStep(NamedTuple):
    """One new token for each row of a batch."""

    tables: Sequence[Tensor]
    """What `Paged.tables` made for these rows, on the device."""
    positions: Tensor
    """[rows]: how many tokens stand before the new one."""
    writes: Tensor
    """[rows]: the slot that takes the new key and value."""
    duplicates: DuplicateRows | None
    """If given, the model computes only the leaders, and every row gets its leader's key."""


class Paged(Protocol):
    """What reads the KV cache in decoding, for one run of batches.

    It has two halves, so that a GPU can replay the second while only the tables' values change.
    """

    def tables(
        self, rows: Sequence[Row], steps: int, spare_slot: int, padded_rows: int | None
    ) -> Sequence[npt.NDArray[np.int64]]:
        """On the host: where the rows' keys and values lie during their next `steps` tokens.

        With `padded_rows`, the tables have that many rows and only a few different shapes.
        """


class PagedAttention(Paged, Protocol):
    def layout(self, keys: Tensor, values: Tensor, step: DecodeStep) -> Layout:
        """On the device: attention over keys and values [layers, kv heads, slots, dim]."""


class BlockWeights(NamedTuple):
    """A block of Llama or a close relative."""

    linears: Sequence[LinearWeights]
    """Query, key, value, output, gate, up and down."""
    gains: Sequence[Tensor]
    """Of the RMS norms before attention and before the MLP, then any of queries and keys."""
    epsilon: float
    variant: Variant


class PagedBlocks(Paged, Protocol):
    def run(
        self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, step: DecodeStep
    ) -> Tensor:
        """On the device: the last block's output for x [rows, hidden]. No row is a duplicate."""
