"""Keys and values for decoding, stored once wherever they are shared, as in Hydragen.

The shared prefix, the prompts and the rows' own tokens each have a KV cache. All the
queries that share an entry meet it in one matrix product, and one softmax spans the views.

On a CPU the products are so small that an operator's overhead rivals its work. So whatever can be
is sliced and indexed once for a step, not once for each layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from groupwise.backends.pytorch.device import lazy_zeros
from groupwise.backends.pytorch.model.attention import Layout, Variant, additive_mask
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.backends.pytorch.model.states import CacheShape

Product = Callable[[Tensor, Tensor], Tensor]


class KVCache:
    """Preallocated keys and values, each [layers, entries, kv heads, length, dim]."""

    def __init__(
        self, policy: Policy, shape: CacheShape, layers: int, entries: int, length: int
    ) -> None:
        size = (layers, entries, shape.heads, length)
        # Not `empty`: a masked position still meets a zero weight, and must not be NaN.
        self.keys, self.values = (
            lazy_zeros((*size, dim), policy.dtype, policy.device)
            for dim in (shape.key_dim, shape.value_dim)
        )


class ModelCache:
    """A `KVCache` for each shape that a model's layers have."""

    def __init__(self, policy: Policy, entries: int, length: int) -> None:
        alike: dict[CacheShape, list[int]] = {}
        for layer, shape in policy.states.caches.items():
            alike.setdefault(shape, []).append(layer)
        self.by_shape = {
            shape: KVCache(policy, shape, len(layers), entries, length)
            for shape, layers in alike.items()
        }
        self.places = {
            layer: (shape, alike[shape].index(layer))
            for layer, shape in policy.states.caches.items()
        }
        """Each layer's shape, and its number among the layers of that shape."""
        self._stores = [x for each in self.by_shape.values() for x in (each.keys, each.values)]

    def put(self, entries: int | slice, layer: int, start: int, pair: Sequence[Tensor]) -> None:
        for store, new in zip(self._of(layer), pair, strict=True):
            store[entries, :, start : start + new.shape[2]] = new[0]

    def pair(self, entry: int, layer: int, length: int) -> tuple[Tensor, ...]:
        """Views of an entry's first tokens, each [1, kv heads, length, dim]."""
        return tuple(store[entry : entry + 1, :, :length] for store in self._of(layer))

    def take(self, entry: int, length: int) -> list[Tensor]:
        """Copies of an entry's first tokens, each [layers, kv heads, length, dim]."""
        return [store[:, entry, :, :length].clone() for store in self._stores]

    def restore(self, entry: int, taken: Sequence[Tensor]) -> None:
        for store, old in zip(self._stores, taken, strict=True):
            store[:, entry, :, : old.shape[2]] = old

    def move(self, source: int, gap: int, length: int) -> None:
        for store in self._stores:
            store[:, gap, :, :length] = store[:, source, :, :length]

    def _of(self, layer: int) -> tuple[Tensor, Tensor]:
        shape, number = self.places[layer]
        return self.by_shape[shape].keys[number], self.by_shape[shape].values[number]


class CacheView:
    """The part of a cache that one decoding step reads. Row i reads entry i.

    `positions` says where each key stands in a row's sequence, and `visible` whether the row has
    such a key; both are [rows, length].
    """

    def __init__(self, cache: KVCache, entries: int, positions: Tensor, visible: Tensor) -> None:
        self.positions, self.visible = positions, visible
        keys, values = (
            store[:, :entries, :, : positions.shape[1]].flatten(1, 2)
            for store in (cache.keys, cache.values)
        )
        self.keys = keys.mT.unbind()
        """For each layer, [entries * kv heads, dim, length]."""
        self.values = values.unbind()
        """For each layer, [entries * kv heads, length, dim]."""

    def multiply(self, product: Product, x: Tensor, entries: Tensor) -> Tensor:
        """Each of x [rows * kv heads, queries, n] times its own matrix among `entries`."""
        return product(x, entries)


class SharedCacheView(CacheView):
    """Several rows read each entry. They sit in a grid of entries by lanes.

    `cells` [rows] is each row's place in the grid, and `occupants` [entries, lanes] the row in
    each place. An empty place may name any row.
    """

    def __init__(
        self, cache: KVCache, positions: Tensor, visible: Tensor, cells: Tensor, occupants: Tensor
    ) -> None:
        super().__init__(cache, len(occupants), positions, visible)
        heads, lanes, cells = cache.keys.shape[2], occupants.shape[1], cells[:, None]
        head = torch.arange(heads, device=cells.device)
        # Between the orders [row, head] and [entry, head, lane].
        self._to_grid = (occupants[:, None, :] * heads + head[:, None]).flatten()
        self._to_rows = ((cells // lanes * heads + head) * lanes + cells % lanes).flatten()

    def multiply(self, product: Product, x: Tensor, entries: Tensor) -> Tensor:
        batch, inner, outer = entries.shape
        grid = product(x.index_select(0, self._to_grid).view(batch, -1, inner), entries)
        return grid.view(-1, x.shape[1], outer).index_select(0, self._to_rows)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In float32, as the learner's fused attention has them. bfloat16 is too coarse."""
    if queries.is_cuda and queries.dtype != torch.float32:
        return torch.bmm(queries, keys, out_dtype=torch.float32)
    return torch.bmm(queries.float(), keys.float())


class DecodeLayout:
    """One new token for each row. The last view is the rows' own, and takes the new keys."""

    def __init__(self, views: Sequence[CacheView], lengths: Tensor, positions: Tensor) -> None:
        self._views, self._positions = views, positions
        own = views[-1]
        batch, key_dim, _ = own.keys[0].shape
        newest = lengths[:, None].expand(-1, batch // len(lengths)).reshape(batch, 1, 1)
        self._new_key = newest.expand(-1, key_dim, 1)
        self._new_value = newest.expand(-1, 1, own.values[0].shape[2])
        self._widths = [view.positions.shape[1] for view in views]
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant
    ) -> Tensor:
        _, heads, rows, dim = query.shape
        views, own, batch = self._views, self._views[-1], rows * key.shape[1]
        own.keys[layer].scatter_(2, self._new_key, key.transpose(1, 2).reshape(batch, -1, 1))
        own.values[layer].scatter_(1, self._new_value, value.transpose(1, 2).reshape(batch, 1, -1))

        # Heads that share keys are extra queries on them.
        query = query.transpose(1, 2).reshape(batch, -1, dim)
        scores = torch.cat([view.multiply(_scores, query, view.keys[layer]) for view in views], 2)
        weights = variant.probabilities(scores.view(rows, heads, 1, -1), self._mask(variant.window))
        *parts, own_part = (
            weights.to(value.dtype).reshape(scores.shape).split_with_sizes(self._widths, 2)
        )
        out = own.multiply(torch.bmm, own_part, own.values[layer])
        for view, part in zip(views, parts, strict=False):
            out += view.multiply(torch.bmm, part, view.values[layer])
        return out.view(1, rows, heads, -1)

    def _mask(self, window: int | None) -> Tensor:
        """[rows, 1, 1, keys], built once for all layers."""
        if window not in self._masks:
            visible = torch.cat([view.visible for view in self._views], 1)
            if window is not None:
                at = torch.cat([view.positions for view in self._views], 1)
                visible &= at > self._positions[:, None] - window
            self._masks[window] = additive_mask(visible, torch.float32)[:, None, None]
        return self._masks[window]


@dataclass(frozen=True)
class DeduplicatedLayout:
    """Lets the model compute one row for several that are the same so far.

    Each still gets its own keys and values, so it is free to part from the others at any token.
    """

    all_rows: Layout
    leaders: Tensor
    leader_of: Tensor

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant
    ) -> Tensor:
        query, key, value = (
            x.transpose(1, 2).index_select(1, self.leader_of).transpose(1, 2)
            for x in (query, key, value)
        )
        return self.all_rows.attend(layer, query, key, value, variant).index_select(1, self.leaders)
