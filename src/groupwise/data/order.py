"""Which problems each step sees. The seed and a count alone decide, so a resume is exact."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


def draw(items: Sequence[T], drawn: int, count: int, seed: int) -> list[T]:
    """The next items after `drawn` others. Each epoch has every item once, in a new order."""
    places = (divmod(index, len(items)) for index in range(drawn, drawn + count))
    return [items[int(_shuffled(len(items), seed, epoch)[offset])] for epoch, offset in places]


def fixed_subset(items: Sequence[T], size: int | None) -> list[T]:
    """A random subset that is the same for every run and seed, so that their scores compare."""
    return [items[index] for index in sorted(_shuffled(len(items), 0, 0)[:size].tolist())]


@lru_cache(maxsize=32)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng((seed, epoch)).permutation(count)
