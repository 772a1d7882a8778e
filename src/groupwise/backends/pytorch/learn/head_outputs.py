"""Take a pass's hidden states through as little of the output head as its tokens need.

A forced token needs none of it, and a token with few alternatives needs only their rows.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from groupwise.backends.common.learner import Outputs
from groupwise.backends.common.packing import Segment, indices_of, joined_paths
from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.pytorch.learn.scorer import ExtraOutputs
from groupwise.backends.pytorch.model.head import Head
from groupwise.backends.pytorch.model.head_recomputed import logprobs_and_entropies
from groupwise.backends.pytorch.model.masks import MaskTable, pack
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.types import FORCED, TokenGroup, TokenMask

NARROW = 1024
"""A mask that allows at most this many tokens is narrow, as those of labels and numbers are."""
MOST_COPIED = 8 * NARROW
"""The most rows of the head that are copied for a pass's narrow masks."""

_Row = tuple[int, TokenMask | None]
"""What goes through the head once: a place in the pass, and a mask under which it is scored."""


def head_outputs(
    policy: Policy,
    groups: Sequence[TokenGroup],
    segments: Sequence[Segment],
    hidden: Tensor,
    temperature: float,
    plan: LearningPlan,
    wanted: ExtraOutputs,
) -> Outputs:
    """Return the outputs [completion tokens] for the hidden states [segment tokens, hidden].

    A token that several completions share goes through the head once, and is repeated in the
    result.
    """
    whole, entropies = Head.of(policy), wanted.entropies and torch.is_grad_enabled()

    def score(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return [1 or 2, rows]: the log-probabilities, and the entropies if they are computed."""
        arguments = hidden, targets, temperature, plan.head_chunk
        if entropies or head.trains:
            return torch.stack(logprobs_and_entropies(head, *arguments))
        return head.logprobs(*arguments)[None]

    predictions = policy.tensor([token for part in segments for token in part.predictions])
    order, indices = [i for path in joined_paths(segments) for i in path], indices_of(segments)
    if any(groups[number].masks for number, _ in indices):
        masks = (mask for number, index in indices for mask in groups[number].masks_of(index))
        tokens, parts = list(zip(order, masks, strict=True)), []
        numbers: dict[_Row, int] = {}
        for kind, rows in _rows_by_kind(tokens).items():
            places = policy.tensor([place for place, _ in rows])
            head, targets = _masked(whole, kind, [mask for _, mask in rows], predictions[places])
            parts.append(score(head, hidden.index_select(0, places), targets))
            numbers |= {row: number for number, row in enumerate(rows, len(numbers))}
        values = torch.cat([*parts, parts[0].new_zeros(len(parts[0]), 1)], 1)
        order = [numbers.get(token, len(numbers)) for token in tokens]  # Forced ones read the zero.
    else:
        values = score(whole, hidden, predictions)
    values = values.index_select(1, policy.tensor(order))
    return Outputs(values[0], values[1] if entropies else None)


_Kind = Literal["free", "narrow", "wide"]


def _rows_by_kind(tokens: Sequence[_Row]) -> dict[_Kind, list[_Row]]:
    rows: dict[_Kind, list[_Row]] = defaultdict(list)
    for place, mask in dict.fromkeys(tokens):
        if mask != FORCED:
            rows[_kind(mask)].append((place, mask))
    # With no row at all, there would be no graph to go back through, which sharded ranks need.
    return rows or {"free": [(0, None)]}


@lru_cache(maxsize=1024)
def _kind(mask: TokenMask | None) -> _Kind:
    if mask is None:
        return "free"
    return "narrow" if int.from_bytes(mask).bit_count() <= NARROW else "wide"


def _masked(
    head: Head, kind: _Kind, masks: Sequence[TokenMask | None], targets: Tensor
) -> tuple[Head, Tensor]:
    """Return the head that scores rows under these masks, and the targets as it numbers them."""
    if kind == "free":
        return head, targets
    if kind == "narrow":
        distinct = list(dict.fromkeys(masks))
        bits = pack(distinct, len(head.weight))
        union = np.unpackbits(np.bitwise_or.reduce(bits), count=len(head.weight), bitorder="little")
        if len(ids := np.flatnonzero(union)) <= MOST_COPIED:
            among = np.packbits(bits[:, ids // 8] >> (ids % 8) & 1, axis=1, bitorder="little")
            renumbered = dict(zip(distinct, map(bytes, among), strict=True))
            masks, tokens = [renumbered[m] for m in masks], targets.new_tensor(ids)
            head, targets = head.among(tokens), torch.searchsorted(tokens, targets)
    return replace(head, masks=MaskTable.of(masks, len(head.weight), targets.device)), targets
