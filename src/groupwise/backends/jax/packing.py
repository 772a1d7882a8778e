"""Groups as rows of a few fixed lengths: trees of a shared prefix, prompts and completions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from groupwise.backends.common.packing import batches, by_source, shared_length
from groupwise.backends.jax.devices import bucket
from groupwise.types import Index, TokenGroup, TokenIds

Integers = npt.NDArray[np.int32]

FULL_ROW = 512
"""Small groups share a row up to this length. Past it, the mask would discard too much."""


class Rows(NamedTuple):
    """Each is [rows, tokens]. A padding token sees only itself."""

    ids: Integers
    positions: Integers
    reach: Integers
    targets: Integers


class MicroBatch(NamedTuple):
    rows: Rows
    indices: list[Index]
    places: Integers
    """Where those completions' tokens are, with the rows laid end to end."""


@dataclass
class _Row:
    tokens: list[tuple[int, int, int, int]] = field(default_factory=list)
    indices: list[Index] = field(default_factory=list)
    places: list[int] = field(default_factory=list)

    def add(self, ids: TokenIds, start: int, below: int, targets: TokenIds = ()) -> None:
        """Append tokens from position `start` on. The next `below` tokens descend from them."""
        here = len(self.tokens)
        self.places += range(here, here + len(targets))
        pairs = enumerate(zip(ids, targets or (0,) * len(ids), strict=True), start)
        self.tokens += [(token, at, here + len(ids) + below, after) for at, (token, after) in pairs]


def micro_batches(groups: Sequence[TokenGroup], most: int, devices: int) -> Iterator[MicroBatch]:
    """Yield batches with a row for each device, splitting only groups of over `most` tokens."""
    for numbers in by_source(groups):
        yield from _sharing_a_prefix({number: groups[number] for number in numbers}, most, devices)


def _sharing_a_prefix(
    groups: Mapping[int, TokenGroup], most: int, devices: int
) -> Iterator[MicroBatch]:
    shared = shared_length([group.prompt.keys for group in groups.values()])
    pieces = [
        (number, part)
        for number, group in groups.items()
        for part in batches(enumerate(group.completions), lambda numbered: len(numbered[1]), most)
    ]

    def size(piece: tuple[int, list[tuple[int, TokenIds]]]) -> int:
        unshared = len(groups[piece[0]].prompt.ids) - 1 - shared
        return unshared + sum(len(ids) for _, ids in piece[1])

    even = min(FULL_ROW, most, shared + sum(map(size, pieces)) // devices)
    length = bucket(max(shared + max(map(size, pieces)), even))
    rows = []
    for members in batches(pieces, size, length - shared):
        rows.append(row := _Row())
        row.add(groups[min(groups)].prompt.ids[:shared], 0, sum(map(size, members)))
        for number, part in members:
            prompt = groups[number].prompt.ids
            row.add(prompt[shared:-1], shared, sum(len(ids) for _, ids in part))
            for index, ids in part:
                row.add(prompt[-1:] + ids[:-1], len(prompt) - 1, 0, targets=ids)
                row.indices.append((number, index))
    for part_of_rows in batches(rows, lambda _: 1, devices):
        yield _stacked(part_of_rows, devices, length)


def _stacked(rows: Sequence[_Row], count: int, length: int) -> MicroBatch:
    table = np.zeros((4, count, length), np.int32)
    Rows(*table).reach[:] = np.arange(1, length + 1)
    for number, row in enumerate(rows):
        table[:, number, : len(row.tokens)] = np.transpose(row.tokens)
    places = [number * length + at for number, row in enumerate(rows) for at in row.places]
    indices = [index for row in rows for index in row.indices]
    return MicroBatch(Rows(*table), indices, np.array(places, np.int32))
