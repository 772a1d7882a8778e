"""What mlx-lm's attention layers take as a cache, so that the models' own code runs unchanged.

A layer reads its positions from `offset`, gives its keys and values to `update_and_fetch`, and
attends to what that returns under `make_mask`. A recurrent layer reads and writes its states by
their numbers.
"""

from collections.abc import Sequence

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

Pair = tuple[mx.array, ...]
"""Keys and values, each [rows, kv heads, tokens, dim]. Empty where there are no tokens.

For a recurrent layer, its states instead, each [rows, ...].
"""


class Continuation:
    """Rows that all go on from one prompt. It stays differentiable, and notes their own pair."""

    def __init__(self, past: Pair = ()) -> None:
        self.past = past
        self.own: Pair = ()
        self.windowed = False

    @property
    def offset(self) -> int:
        return self.past[0].shape[2] if self.past else 0

    def update_and_fetch(self, *own: mx.array) -> Pair:
        self.own = own
        if not self.past:
            return own
        return tuple(
            mx.concatenate([mx.broadcast_to(past, (len(new), *past.shape[1:])), new], axis=2)
            for past, new in zip(self.past, own, strict=True)
        )

    def whole(self) -> Pair:
        """What one row leaves, with its past."""
        return tuple(
            mx.concatenate(list(both), 2) for both in zip(self.past, self.own, strict=True)
        )

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str:
        self.windowed |= window_size is not None
        if not (return_array or window_size):
            return "causal"
        mask: mx.array = create_causal_mask(length, self.offset, window_size)
        return mask


class Rows:
    """Preallocated keys and values of the completions being written, each at its own length."""

    def __init__(self, width: int, capacity: int) -> None:
        self._width, self._capacity = width, capacity
        self.stores: list[mx.array] = []
        self.offset, self._extent = mx.array([0]), 1

    def seek(self, lengths: mx.array, extent: int) -> None:
        """The next step is on the first rows, which hold `lengths` tokens, all below `extent`."""
        self.offset, self._extent = lengths, extent

    def fill(self, rows: Sequence[int], prompt: Pair) -> None:
        if not prompt:
            return
        for store, new in zip(self._stores_for(prompt), prompt, strict=True):
            for row in rows:
                store[row : row + 1, :, : new.shape[2]] = new

    def take(self, row: int, length: int) -> Pair:
        return tuple(mx.contiguous(store[row : row + 1, :, :length]) for store in self.stores)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        _move(self.stores, moves)

    def update_and_fetch(self, *own: mx.array) -> Pair:
        rows = len(own[0])
        for store, new in zip(self._stores_for(own), own, strict=True):
            store[mx.arange(rows), :, self.offset] = new[:, :, 0]
        return tuple(store[:rows, :, : self._extent] for store in self.stores)

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array:
        """[rows, 1, 1, keys]"""
        behind = self.offset[:, None, None, None] - mx.arange(self._extent)
        return (behind >= 0) & (behind < (window_size or self._extent))

    def _stores_for(self, pair: Pair) -> list[mx.array]:
        self.stores = self.stores or [
            mx.zeros((self._width, x.shape[1], self._capacity, x.shape[3]), x.dtype) for x in pair
        ]
        return self.stores


class _States:
    lengths = None
    """No row's last state is wanted from within its padding."""

    def advance(self, tokens: int) -> None:
        """A state has no position."""


class Fork(_States):
    """A recurrent layer's `Continuation`."""

    def __init__(self, past: Pair, rows: int) -> None:
        self.past, self._rows = past, rows
        self.own: Pair = ()

    def __getitem__(self, number: int) -> mx.array | None:
        if not self.past:
            return None
        return mx.broadcast_to(self.past[number], (self._rows, *self.past[number].shape[1:]))

    def __setitem__(self, number: int, state: mx.array) -> None:
        self.own = (*self.own[:number], state)

    def whole(self) -> Pair:
        return self.own


class RowStates(_States):
    """A recurrent layer's `Rows`."""

    def __init__(self, width: int, like: Pair) -> None:
        self.stores = [mx.zeros((width, *x.shape[1:]), x.dtype) for x in like]
        self._rows = 0

    def __getitem__(self, number: int) -> mx.array:
        return self.stores[number][: self._rows]

    def __setitem__(self, number: int, states: mx.array) -> None:
        self.stores[number][: self._rows] = states

    def seek(self, lengths: mx.array, extent: int) -> None:
        self._rows = len(lengths)

    def fill(self, rows: Sequence[int], prompt: Pair) -> None:
        for number, store in enumerate(self.stores):
            store[mx.array(list(rows))] = prompt[number] if prompt else 0

    def take(self, row: int, length: int) -> Pair:
        return tuple(mx.contiguous(store[row : row + 1]) for store in self.stores)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        _move(self.stores, moves)


def _move(stores: Sequence[mx.array], moves: Sequence[tuple[int, int]]) -> None:
    sources, gaps = (mx.array(side) for side in zip(*moves, strict=True))
    for store in stores:
        store[gaps] = store[sources]
