"""The state of the rows being decoded, on the device, and the step that advances it.

A step reads and writes only preallocated tensors, and never asks the device for a value. So a GPU
can replay it as a graph, many times between two visits from the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from groupwise.backends.common.packing import Segment, batches, extend
from groupwise.backends.common.planner import SamplingPlan
from groupwise.backends.common.scheduling import DuplicateRows, Moves, TokenSequence
from groupwise.backends.pytorch.generate.kv_cache import (
    CacheView,
    DecodeLayout,
    DeduplicatedLayout,
    KVCache,
    ModelCache,
    SharedCacheView,
)
from groupwise.backends.pytorch.generate.recurrent_states import HybridLayout, RowStates, Snapshot
from groupwise.backends.pytorch.generate.sampling import choose_tokens
from groupwise.backends.pytorch.model.attention import Layout, run_blocks
from groupwise.backends.pytorch.model.head import Head
from groupwise.backends.pytorch.model.packed import Context, context_of
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.backends.pytorch.model.states import CacheShape, Recurrent
from groupwise.types import Request, Sampling


class Extent(NamedTuple):
    """How much of the state a step covers. Equal extents run the same kernels."""

    rows: int
    slots: int
    prompt_length: int
    own_length: int


class _Parked(NamedTuple):
    length: int
    keys_and_values: list[Tensor]
    states: Snapshot


class Decoder:
    def __init__(
        self,
        policy: Policy,
        requests: Sequence[Request],
        sampling: Sampling,
        plan: SamplingPlan,
        prefix: Segment | None,
    ) -> None:
        self._policy, self._sampling, self._plan = policy, sampling, plan
        self._head = Head.of(policy)
        self._prefix, self._prefix_length = prefix, len(prefix.ids) if prefix else 0
        self.shared = self._prefix_length if plan.prefix_stored_once else 0
        """Where the prompts' slots begin. A short prefix is copied into each of them."""
        rest = max(len(request.prompt_ids) for request in requests) - 1 - self.shared
        # One spare column takes the writes of rows that run on after their limit.
        columns = max(request.max_tokens for request in requests) + 1
        self.capacity = Extent(plan.width, plan.slots, rest, columns)

        self._prefixes = ModelCache(policy, 1, self.shared)
        self._prompts = ModelCache(policy, plan.slots, rest)
        self._own = ModelCache(policy, plan.width, columns)
        self._after_prefix = dict(policy.states.recurrent)
        self._after_prompts: dict[int, dict[Recurrent, Tensor]] = {}
        self._states = RowStates(policy, plan.width)

        def per_row(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(plan.width, *shape, dtype=dtype, device=policy.device)

        self._inputs, self._starts = per_row(), per_row()
        self._lengths, self._limits = per_row(), per_row()
        self._ids, self._logprobs = per_row(columns), per_row(columns, dtype=torch.float32)
        self._uniforms = per_row(columns, 2, dtype=torch.float32)
        self._cells = per_row()
        self._occupants = policy.tensor([[0] * sampling.count] * plan.slots)

        self._context: Context = {}
        self._parked: dict[TokenSequence, _Parked] = {}

    def open(self, computed: Context) -> None:
        """Take what the prefix leaves, before any prefill."""
        self._context = computed
        for (_, name), left in computed.items():
            if isinstance(name, Recurrent):
                self._after_prefix[name] = left[0]
            else:
                (self._prefixes if self.shared else self._prompts).put(slice(None), name, 0, left)

    def prefill(self, slots: dict[int, Request]) -> None:
        """Compute each request's prompt into its slot."""
        self._after_prompts |= {slot: dict(self._after_prefix) for slot in slots}
        slot_of = {
            segment: slot
            for slot, request in slots.items()
            if (ids := request.prompt_ids[self._prefix_length : -1])
            and (segment := extend(self._prefix, ids))
        }
        for segments in batches(slot_of, lambda s: len(s.ids), self._plan.prefill_tokens):
            computed = context_of(self._policy, segments, self._context)
            for (segment, name), left in computed.items():
                if isinstance(name, Recurrent):
                    self._after_prompts[slot_of[segment]][name] = left[0]
                else:
                    self._prompts.put(slot_of[segment], name, segment.start - self.shared, left)

    def start(self, row: int, slot: int, sequence: TokenSequence) -> None:
        """Go on from the last token, which for a new completion is its prompt's."""
        request = sequence.request
        self._states.put(row, self._after_prompts[slot])
        self._inputs[row] = (sequence.ids or request.prompt_ids)[-1]
        self._starts[row] = len(request.prompt_ids) - 1
        self._lengths[row], self._limits[row] = len(sequence.ids), request.max_tokens
        self._uniforms[row, : request.max_tokens] = torch.from_numpy(sequence.uniforms())

    def park(self, row: int, sequence: TokenSequence) -> None:
        """Keep a row's own keys, values and states while its tool runs."""
        self._parked = {each: own for each, own in self._parked.items() if not each.finish_reason}
        length = len(sequence.ids)
        self._parked[sequence] = _Parked(
            length, self._own.take(row, length), self._states.take(row)
        )

    def resume(self, rows: dict[int, TokenSequence], slots: Sequence[int]) -> None:
        """Give parked rows back what they had, and compute only what they have been given.

        Rows with the same history share that pass.
        """
        context: Context = {}
        segments: dict[tuple[int, ...], Segment] = {}
        readers: dict[Segment, list[tuple[int, int]]] = {}
        for row, sequence in rows.items():
            if (parked := self._parked.pop(sequence, None)) is None:
                continue
            self._own.restore(row, parked.keys_and_values)
            known, history = parked.length, (sequence.prompt, *sequence.ids)
            if history not in segments:
                past = self._past(row, slots.index(sequence.prompt), sequence, known, context)
                context |= {(past, name): (state,) for name, state in parked.states.items()}
                given = tuple(sequence.ids[known - 1 : -1])
                segments[history] = Segment(given, past, [range(len(given))])
            readers.setdefault(segments[history], []).append((row, known))
        for batch in batches(readers, lambda s: len(s.ids), self._plan.prefill_tokens):
            for (segment, name), left in context_of(self._policy, batch, context).items():
                for row, known in readers[segment]:
                    if isinstance(name, Recurrent):
                        self._states.put(row, {name: left[0]})
                    else:
                        self._own.put(row, name, known, left)

    def _past(
        self, row: int, slot: int, sequence: TokenSequence, known: int, context: Context
    ) -> Segment:
        """What a row has computed so far, as segments whose keys and values go into `context`."""
        *prompt, last = sequence.request.prompt_ids
        parent = None
        for cache, entry, ids in (
            (self._prefixes, 0, prompt[: self.shared]),
            (self._prompts, slot, prompt[self.shared :]),
            (self._own, row, [last, *sequence.ids[: known - 1]]),
        ):
            if ids:
                parent = Segment(tuple(ids), parent, [range(len(ids))])
                for layer in cache.places:
                    context[parent, layer] = cache.pair(entry, layer, len(ids))
        assert parent
        return parent

    def seat(self, cells: Sequence[int]) -> None:
        """Tell each row which slot and lane are its own."""
        seats = self._policy.tensor(cells)
        self._lengths[len(cells) :] = 0  # A step may cover idle rows, which must write in bounds.
        self._cells.zero_()[: len(cells)] = seats
        self._occupants.zero_().view(-1)[seats] = self._policy.tensor(range(len(cells)))

    def move(self, rows: Moves, slots: Moves, extent: Extent) -> None:
        for source, gap in slots:
            # All of it: a slot whose rows are still waiting may be longer than `extent`.
            self._prompts.move(source, gap, self.capacity.prompt_length)
            self._after_prompts[gap] = self._after_prompts.pop(source)
        for source, gap in rows:
            self._own.move(source, gap, extent.own_length)
            self._states.move(source, gap)
            for state in (self._inputs, self._starts, self._lengths, self._limits, self._uniforms):
                state[gap] = state[source]

    def step(self, extent: Extent, duplicates: DuplicateRows | None = None) -> None:
        """Sample one token in each of the first `extent.rows` rows."""
        rows = extent.rows
        lengths = self._lengths[:rows]
        positions = self._starts[:rows] + lengths
        logits = self._logits(
            self._inputs[:rows], positions, self._layout(extent, duplicates), duplicates
        )

        column = lengths[:, None]
        uniforms = self._uniforms[:rows].gather(1, column[:, :, None].expand(-1, 1, 2))[:, 0]
        tokens, logprobs = choose_tokens(logits, uniforms, self._sampling)
        self._ids.scatter_(1, column, tokens[:, None])
        self._logprobs.scatter_(1, column, logprobs[:, None])
        self._inputs[:rows] = tokens
        lengths.add_(1).clamp_(max=self._limits[:rows])

    def _logits(
        self, ids: Tensor, positions: Tensor, layout: Layout, duplicates: DuplicateRows | None
    ) -> Tensor:
        if duplicates is None:
            return self._head.logits(run_blocks(self._policy, ids, positions, layout))
        leaders, leader_of = map(self._policy.tensor, duplicates)
        hidden = run_blocks(self._policy, ids[leaders], positions[leaders], layout)
        return self._head.logits(hidden).index_select(0, leader_of)

    def read(self, sequences: Sequence[TokenSequence], steps: int) -> None:
        """Give each sequence the tokens of the last `steps` steps."""
        columns = self._policy.tensor([range(len(d.ids), len(d.ids) + steps) for d in sequences])
        columns.clamp_(max=self.capacity.own_length - 1)
        ids, logprobs = (x.gather(1, columns).tolist() for x in (self._ids, self._logprobs))
        for sequence, *new in zip(sequences, ids, logprobs, strict=True):
            for token, logprob in zip(*new, strict=True):
                sequence.append(token, logprob)

    def _layout(self, extent: Extent, duplicates: DuplicateRows | None) -> Layout:
        policy, places = self._policy, self._own.places
        layouts = {each: self._attention(each, extent, duplicates) for each in self._own.by_shape}
        if len(layouts) == 1 and len(places) == len(policy.blocks):
            return layouts.popitem()[1]
        attention = {layer: (layouts[shape], number) for layer, (shape, number) in places.items()}
        # A layer that borrows keys writes them again where they are, which changes nothing.
        attention |= {layer: attention[lender] for layer, lender in policy.states.lenders.items()}
        rows = duplicates and (policy.tensor(duplicates[0]), policy.tensor(duplicates[1]))
        return HybridLayout(attention, self._states, rows)

    def _attention(
        self, shape: CacheShape, extent: Extent, duplicates: DuplicateRows | None
    ) -> Layout:
        caches = [each.by_shape[shape] for each in (self._prefixes, self._prompts, self._own)]
        if (kernel := self._policy.kernels.decode_attention) and shape.key_dim == shape.value_dim:
            return kernel(caches, *self._spans(extent.rows), duplicates)
        starts, lengths = self._starts[: extent.rows], self._lengths[: extent.rows]
        layout = DecodeLayout(self._views(extent, *caches), lengths, starts + lengths)
        return (
            DeduplicatedLayout(layout, *map(self._policy.tensor, duplicates))
            if duplicates
            else layout
        )

    def _spans(self, rows: int) -> tuple[Tensor, Tensor]:
        """[rows, caches] each: the entry that a row reads, and how many of its tokens."""
        slots = self._cells[:rows] // self._sampling.count
        rests = (self._starts[:rows] - self.shared).clamp(min=0)  # An idle row has no prompt.
        return (
            torch.stack([torch.zeros_like(slots), slots, torch.arange(rows)], 1),
            torch.stack([torch.full_like(rests, self.shared), rests, self._lengths[:rows] + 1], 1),
        )

    def _views(
        self, extent: Extent, prefixes: KVCache, prompts: KVCache, own: KVCache
    ) -> list[CacheView]:
        rows = extent.rows
        starts, lengths = self._starts[:rows, None], self._lengths[:rows, None]

        def span(start: int, length: int) -> Tensor:
            return torch.arange(start, start + length, device=starts.device).expand(rows, -1)

        views: list[CacheView] = []
        if self.shared:
            at, every_row = span(0, self.shared), span(0, rows)[0]
            views.append(SharedCacheView(prefixes, at, at < starts, every_row, every_row[None]))
        if extent.prompt_length:
            at = span(self.shared, extent.prompt_length)
            seats = self._cells[:rows], self._occupants[: extent.slots]
            views.append(SharedCacheView(prompts, at, at < starts, *seats))
        at = span(0, extent.own_length)
        return [*views, CacheView(own, rows, starts + at, at <= lengths)]
