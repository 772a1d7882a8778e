"""The decoding layout on the kernel in decode.c."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from groupwise.backends.pytorch.kernels.library import Struct, call, dense
from groupwise.backends.scheduling import Twins

if TYPE_CHECKING:
    from groupwise.backends.pytorch.attention import Variant
    from groupwise.backends.pytorch.cache import Shelf


class DecodeAttention:
    """One new token for each row, which reads `lengths[row, i]` tokens of entry `entries[row, i]`
    on shelf i. The last shelf is the rows' own, and its lengths count the new token.

    With `twins`, the model computes only their leaders.
    """

    def __init__(
        self,
        shelves: Sequence["Shelf"],
        entries: Tensor,
        lengths: Tensor,
        twins: Twins | None = None,
    ) -> None:
        table = Struct(*(x for s in shelves for x in (s.keys, s.values, *s.keys.shape[1::2])))
        limits = torch.tensor([shelf.keys.shape[1::2] for shelf in shelves])
        assert ((entries >= 0) & (entries < limits[:, 0])).all()
        assert ((lengths >= 0) & (lengths <= limits[:, 1])).all()
        leaders, leader_of = map(torch.tensor, twins or [range(len(entries))] * 2)
        self.distinct = len(leaders)
        spans = torch.stack([entries, lengths], -1)
        self.step = Struct(table, spans, leaders, leader_of, len(shelves), len(spans), len(leaders))

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: "Variant"
    ) -> Tensor:
        query, key, value = (dense(x.transpose(1, 2)) for x in (query, key, value))
        _, rows, heads, dim = query.shape
        assert rows == self.distinct
        out = torch.empty_like(query)
        sinks = None if variant.sinks is None else dense(variant.sinks)
        sizes = layer, heads, key.shape[2], dim, variant.window or 0
        call(
            "decode",
            out,
            query,
            key,
            value,
            self.step,
            sinks,
            *sizes,
            variant.scale,
            variant.softcap or 0,
        )
        return out
