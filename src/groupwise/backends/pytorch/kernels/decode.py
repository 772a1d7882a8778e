"""The decoding layout on the kernel in decode.c."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from groupwise.backends.common.scheduling import DuplicateRows
from groupwise.backends.pytorch.kernels.library import Struct, call, dense

if TYPE_CHECKING:
    from groupwise.backends.pytorch.generate.kv_cache import KVCache
    from groupwise.backends.pytorch.model.attention import Variant


class DecodeAttention:
    """One new token for each row, which reads `lengths[row, i]` tokens of entry `entries[row, i]`
    on cache i. The last cache is the rows' own, and its lengths count the new token.

    With `duplicates`, the model computes only their leaders.
    """

    def __init__(
        self,
        caches: Sequence["KVCache"],
        entries: Tensor,
        lengths: Tensor,
        duplicates: DuplicateRows | None = None,
    ) -> None:
        table = Struct(*(x for s in caches for x in (s.keys, s.values, *s.keys.shape[1::2])))
        limits = torch.tensor([cache.keys.shape[1::2] for cache in caches])
        assert ((entries >= 0) & (entries < limits[:, 0])).all()
        assert ((lengths >= 0) & (lengths <= limits[:, 1])).all()
        leaders, leader_of = map(torch.tensor, duplicates or [range(len(entries))] * 2)
        self.distinct = len(leaders)
        spans = torch.stack([entries, lengths], -1)
        self.step = Struct(table, spans, leaders, leader_of, len(caches), len(spans), len(leaders))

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
