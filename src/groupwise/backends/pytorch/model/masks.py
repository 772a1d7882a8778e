"""Token masks as tensors. They stay packed, a bit for each token, until logits are at hand."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from groupwise.types import TokenMask

Bits = npt.NDArray[np.uint8]


def pack(masks: Sequence[TokenMask | None], vocabulary: int) -> Bits:
    """Return [masks, bytes]. A token that the model has and its tokenizer lacks is not allowed.

    None allows every token. So does `FORCED`, whose row is then for the caller to ignore.
    """
    width = -(-vocabulary // 8)
    rows = (mask[:width].ljust(width, b"\0") if mask else b"\xff" * width for mask in masks)
    return np.frombuffer(bytearray().join(rows), np.uint8).reshape(len(masks), width)


def banned(bits: Tensor, start: int, count: int) -> Tensor:
    """Return [rows, count]: which tokens from `start` on are not allowed by bits [rows, bytes]."""
    covering = bits[:, start // 8 : -(-(start + count) // 8), None]
    places = 1 << torch.arange(8, dtype=torch.uint8, device=bits.device)
    return ((covering & places) == 0).flatten(1)[:, start % 8 : start % 8 + count]


class MaskTable(NamedTuple):
    """A mask for each of many rows, most of which repeat another's."""

    bits: Tensor
    """[distinct masks, bytes]"""
    rows: Tensor
    """[rows]: each row's place in `bits`."""

    @classmethod
    def of(
        cls, masks: Sequence[TokenMask | None], vocabulary: int, device: torch.device
    ) -> "MaskTable":
        places: dict[TokenMask | None, int] = {}
        rows = [places.setdefault(mask, len(places)) for mask in masks]
        bits = pack(list(places), vocabulary)
        return cls(torch.as_tensor(bits, device=device), torch.tensor(rows, device=device))

    def banned(self, start: int, count: int) -> Tensor:
        """Return [rows, count]: which tokens from `start` on each row does not allow."""
        return banned(self.bits, start, count).index_select(0, self.rows)
