"""Decoding: a burst of steps, each of which samples one token in every row.

The host describes a burst in a few small tables. A step reads only those and the KV cache, and
never asks the device for a value. So a GPU can replay it as a graph, for any later burst whose
tables have the same shapes.

A constrained row has one mask for a whole burst. Its request drops the tokens that come after the
mask has changed, so it gets just what single steps would give it, and holds no other row up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from groupwise.backends.common.scheduler import DuplicateRows, Row, find_duplicates
from groupwise.backends.pytorch.generate.fused_decoder import FusedDecoder
from groupwise.backends.pytorch.generate.kv_cache import KVCache
from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.operations import (
    DecodeStep,
    Layout,
    Recorder,
    Step,
    Variant,
)
from groupwise.backends.pytorch.kernels.paged_attention import power_of_two
from groupwise.backends.pytorch.kernels.sampling import Methods, settings_of
from groupwise.backends.pytorch.model.attention import run_blocks
from groupwise.backends.pytorch.model.head import Head
from groupwise.backends.pytorch.model.masks import banned, pack
from groupwise.backends.pytorch.model.mixers import DeltaInputs, DeltaRule
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.backends.pytorch.model.states import Recurrent
from groupwise.backends.pytorch.model.vision import position_shift

LEAST_RECORDED_ROWS = 8


class _Burst(NamedTuple):
    step: Tensor
    """[1]: how many of its steps have been made."""
    ids: Tensor
    """[1 + steps, rows]: each row's last token, and then those that are sampled."""
    logprobs: Tensor
    """[steps, rows]"""
    positions: Tensor
    """[2, rows]: that of the first step's input, and the last that the row may reach."""
    writes: Tensor
    """[steps, rows]: the slot for each input's keys and values."""
    uniforms: Tensor
    """[steps, rows, 2]"""
    settings: Tensor
    """[rows, 3], from `settings_of`."""
    masks: Tensor
    """[rows, bytes], from `pack`. It has no rows if none has a constraint."""
    images: Tensor
    """[2, rows]: whether a row has images, and their `position_shift`. Empty if none has."""


class Decoder:
    """It serves for as long as the cache's tensors and the model's forwards stay the same."""

    def __init__(
        self, policy: Policy, cache: KVCache, record: Recorder | None, fused: FusedDecoder | None
    ) -> None:
        self._policy, self._cache, self._head = policy, cache, Head.of(policy)
        # Only PyTorch's operators take values of another size than the keys.
        is_even = all(shape.key_dim == shape.value_dim for shape in cache.stores)
        self._attention = (policy.kernels if is_even else Kernels()).paged_attention()
        self._record, self._fused = record, fused
        self._recordings: dict[object, tuple[list[Tensor], Step]] = {}

    def decode(self, rows: Sequence[Row], steps: int) -> None:
        """Append `steps` tokens to each row's request."""
        padded = None
        if self._record:  # Round up, so that a few recordings serve every burst.
            padded = min(power_of_two(max(len(rows), LEAST_RECORDED_ROWS)), self._cache.rows)
        reader = self._fused.blocks if self._fused else self._attention
        tables = [
            *self._describe(rows, steps, padded or len(rows)),
            *reader.tables(rows, steps, self._cache.spare_slot, padded),
        ]
        methods = Methods.of([row.request.params for row in rows])
        if self._record:
            tensors = self._replay(list(map(torch.from_numpy, tables)), methods, steps)
        else:
            tensors = [torch.as_tensor(table, device=self._policy.device) for table in tables]
            # The host can tell which rows are duplicates only if it has seen every token.
            duplicates = find_duplicates(rows) if steps == 1 and not self._fused else None
            for _ in range(steps):
                self._step(tensors, methods, duplicates)

        burst = _Burst(*tensors[: len(_Burst._fields)])
        sampled = zip(rows, burst.ids[1:].T.tolist(), burst.logprobs.T.tolist(), strict=False)
        for row, ids, logprobs in sampled:
            row.request.extend(ids, logprobs)

    def _describe(self, rows: Sequence[Row], steps: int, count: int) -> list[npt.NDArray[Any]]:
        """A `_Burst` on the host, with idle rows up to `count`."""
        ids, positions = np.zeros((1 + steps, count), np.int64), np.zeros((2, count), np.int64)
        writes = np.full((steps, count), self._cache.spare_slot)
        uniforms = np.zeros((steps, count, 2), np.float32)
        for number, row in enumerate(rows):
            length, room = row.length, row.request.room
            ids[0, number], positions[:, number] = row.last_id, (length, length + room - 1)
            slots = row.slots[length : length + min(steps, room)]
            writes[: len(slots), number] = slots
            uniforms[:, number] = row.request.uniforms(steps)
        settings = np.resize(settings_of([row.request.params for row in rows]), (count, 3))
        logprobs = np.zeros((steps, count), np.float32)
        masks = [row.request.mask for row in rows] + [None] * (count - len(rows))
        bits = pack(masks if any(masks) else [], len(self._head.weight))
        media = [row.request.input.media for row in rows] + [()] * (count - len(rows))
        images = [list(map(bool, media)), list(map(position_shift, media))] if any(media) else []
        burst = np.zeros(1, np.int64), ids, logprobs, positions, writes, uniforms, settings, bits
        return [*burst, np.array(images, np.int64)]

    def _replay(self, tables: list[Tensor], methods: Methods, steps: int) -> list[Tensor]:
        """Run a burst on the tensors of the recording that fits it, and return those."""
        assert self._record
        key = methods, *(table.shape for table in tables)
        if key in self._recordings:
            tensors, step = self._recordings[key]
            for tensor, table in zip(tensors, tables, strict=True):
                tensor.copy_(table)
        else:
            tensors = [table.to(self._policy.device) for table in tables]
            step = self._record(partial(self._step, tensors, methods, None))
            self._recordings[key] = tensors, step
            steps -= 1  # Recording has made the first.
        for _ in range(steps):
            step()
        return tensors

    def _step(
        self, tensors: Sequence[Tensor], methods: Methods, duplicates: DuplicateRows | None
    ) -> None:
        policy, split = self._policy, len(_Burst._fields)
        burst, pages = _Burst(*tensors[:split]), tensors[split:]
        ids, writes, uniforms = (
            x.index_select(0, burst.step)[0] for x in (burst.ids, burst.writes, burst.uniforms)
        )
        # A row that runs on past its limit must stay within the model's positions.
        positions = torch.minimum(burst.positions[0] + burst.step, burst.positions[1])
        step = DecodeStep(pages, positions, writes, duplicates)
        if len(burst.images):
            positions = positions + burst.images[1]
        if self._fused:
            logits = self._head.logits(self._fused.hidden_states(ids, self._cache, step))
        elif duplicates is None:
            logits = self._head.logits(run_blocks(policy, ids, positions, self._layout(step)))
        else:
            leaders, leader_of = map(policy.tensor, duplicates)
            hidden = run_blocks(policy, ids[leaders], positions[leaders], self._layout(step))
            logits = self._head.logits(hidden).index_select(0, leader_of)
        if len(burst.masks):
            logits.masked_fill_(banned(burst.masks, 0, logits.shape[1]), -torch.inf)
        tokens, logprobs = self._choose(logits, uniforms, burst, methods)
        burst.logprobs[burst.step] = logprobs[None]
        burst.ids[burst.step.add_(1)] = tokens[None]

    def _choose(
        self, logits: Tensor, uniforms: Tensor, burst: _Burst, methods: Methods
    ) -> tuple[Tensor, Tensor]:
        """Return each row's token and its log-probability. A row with images draws no placeholder.

        The model's own forward pass would fail on such a sequence. As with top-k, the
        log-probability is still the whole softmax's.
        """
        choose, vision = self._policy.kernels.choose_tokens, self._policy.vision
        if not (len(burst.images) and vision and vision.format.placeholder < logits.shape[1]):
            return choose(logits, uniforms, burst.settings, methods)
        column, has_images = logits[:, vision.format.placeholder], burst.images[0].bool()
        withheld = column.masked_fill(~has_images, -torch.inf)
        column.masked_fill_(has_images, -torch.inf)
        tokens, logprobs = choose(logits, uniforms, burst.settings, methods)
        temperature = burst.settings[:, 0].masked_fill(burst.settings[:, 0] == 0, 1)
        log_odds = logprobs + (withheld - logits.gather(1, tokens[:, None])[:, 0]) / temperature
        return tokens, logprobs - F.softplus(log_odds)

    def _layout(self, step: DecodeStep) -> Layout:
        policy, cache = self._policy, self._cache
        layouts = {
            shape: self._attention.layout(keys, values, step)
            for shape, (keys, values) in cache.stores.items()
        }
        if len(layouts) == 1 and len(cache.places) == len(policy.blocks):
            return layouts.popitem()[1]
        attention = {layer: (layouts[shape], n) for layer, (shape, n) in cache.places.items()}
        # A layer that borrows keys writes them again where they are, which changes nothing.
        attention |= {layer: attention[lender] for layer, lender in policy.states.lenders.items()}
        duplicates = [policy.tensor(rows) for rows in step.duplicates or ()]
        return _HybridLayout(attention, cache.states, policy.kernels, duplicates)


@dataclass(frozen=True)
class _HybridLayout:
    """One new token for each row, where the layers do not all keep the same."""

    attention: Mapping[int, tuple[Layout, int]]
    """For each layer that attends: the layout of its kind of cache, and its number in that."""
    states: Mapping[Recurrent, Tensor]
    """Each [rows, ...]. They are changed in place."""
    kernels: Kernels
    duplicates: Sequence[Tensor]
    """Empty, or the leaders, which alone the model computes, and each row's leader."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant
    ) -> Tensor:
        layout, number = self.attention[layer]
        return layout.attend(number, query, key, value, variant)

    def convolve(self, name: Recurrent, x: Tensor, taps: Tensor) -> Tensor:
        x = self._all_rows(x)
        held = self.states[name][: len(x)]
        window = torch.cat([held, x[:, None]], 1)
        held.copy_(window[:, 1:])
        return self._leaders((window.float() * taps).sum(1).to(x.dtype))

    def recur(self, name: Recurrent, inputs: DeltaInputs, rule: DeltaRule) -> Tensor:
        query, key, value, log_decay, beta = DeltaInputs(*map(self._all_rows, inputs)).normalized()
        held = self.states[name][: len(value)]
        out = self.kernels.delta_step(held, query, key, value, log_decay.exp(), beta)
        return self._leaders(out.to(inputs.value.dtype))

    def _all_rows(self, x: Tensor) -> Tensor:
        return x[self.duplicates[1]] if self.duplicates else x

    def _leaders(self, x: Tensor) -> Tensor:
        return x[self.duplicates[0]] if self.duplicates else x
