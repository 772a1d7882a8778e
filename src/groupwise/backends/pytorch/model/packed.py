"""One forward pass over packed segments, each attending to its ancestors and to itself."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import groupby
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from groupwise.backends.common.packing import BUNDLE_TOKENS, Segment, batches, joined_paths
from groupwise.backends.pytorch.kernels.operations import (
    TreeAttention,
    Variant,
    additive_mask,
    tree_places,
)
from groupwise.backends.pytorch.model.attention import run_blocks
from groupwise.backends.pytorch.model.mixers import DeltaInputs, DeltaRule
from groupwise.backends.pytorch.model.policy import Policy, overriding
from groupwise.backends.pytorch.model.recurrence import TokenTree
from groupwise.backends.pytorch.model.states import Recurrent, State

CUDA_BUNDLE_TOKENS = 2048
"""More than on a CPU: a kernel launch costs more than the products that a mask discards."""
CUDA_TREE_DIM = 256
"""The widest head whose tiles fit every GPU's shared memory. Wider ones use PyTorch's attention."""

Context = dict[tuple[Segment, State], tuple[Tensor, ...]]
"""What later passes need of prompt segments, by segment and layer. An attention layer has keys and
values [1, kv heads, tokens, dim], and a recurrent layer has its state after the last token."""


def hidden_states(policy: Policy, segments: Sequence[Segment], context: Context) -> Tensor:
    """Return the final hidden states [tokens, hidden] of completion segments."""
    return _run(policy, segments, PackedLayout(policy, segments, context))


def hidden_states_after(policy: Policy, prompt: Segment, segments: Sequence[Segment]) -> Tensor:
    """Return the segments' hidden states [tokens, hidden], from one pass with their prompt.

    This is for a policy whose forward pass may not end early, as under FSDP2.
    """
    layout = PromptLayout(policy, [prompt, *segments], {})
    layout.release()
    return _run(policy, [prompt, *segments], layout)[len(prompt.ids) :]


def context_of(policy: Policy, segments: Sequence[Segment], context: Context) -> Context:
    """Return the prompt segments' context. The pass ends as soon as its last state is known."""
    layout = PromptLayout(policy, segments, context)
    unused_queries = {
        module: lambda x, width=module.out_features: x.new_zeros(*x.shape[:-1], width)
        for name, module in policy.blocks[policy.states.last_layer].named_modules()
        if name.endswith(".q_proj")
    }
    with overriding(unused_queries), suppress(_HaveAllStates):
        _run(policy, segments, layout)
    return layout.release()


def _run(policy: Policy, segments: Sequence[Segment], layout: "PackedLayout") -> Tensor:
    if any(segment.media for segment in segments):
        assert policy.vision
        inputs, text_model = policy.vision.text_inputs(segments), policy.causal_lm.get_decoder()
        output = text_model(**inputs, use_cache=False, groupwise_layout=layout)
        return cast(Tensor, output.last_hidden_state[0])
    ids = [token for segment in segments for token in segment.ids]
    return run_blocks(policy, policy.tensor(ids), policy.tensor(_positions(segments)), layout)


def _positions(segments: Sequence[Segment]) -> list[int]:
    return [position for segment in segments for position in segment.positions]


class PackedLayout:
    """The `Layout` of a learning pass, whose segments are concatenated in one row."""

    def __init__(self, policy: Policy, segments: Sequence[Segment], context: Context) -> None:
        self._segments, self._context = segments, context
        self._states, self._device, self._kernels = policy.states, policy.device, policy.kernels
        self._bundle_tokens = CUDA_BUNDLE_TOKENS if policy.device.type == "cuda" else BUNDLE_TOKENS
        self._bundles: dict[bool, list[Bundle]] = {}
        self._images_see_ahead = bool(policy.vision and policy.vision.format.attends_both_ways)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant
    ) -> Tensor:
        """Return attention's output [1, tokens, heads, dim] for inputs [1, heads, tokens, dim]."""
        layer = self._states.lenders.get(layer, layer)
        is_standard = not variant.softcap and variant.sinks is None and key.shape == value.shape
        fits = not query.is_cuda or query.shape[3] <= CUDA_TREE_DIM
        bundles = self._bundled(bool(self._kernels.tree_attention) and is_standard and fits)
        sizes = [bundle.length for bundle in bundles]
        pieces = zip(*(_split_tokens(x, sizes) for x in (query, key, value)), strict=True)
        packed_here = self._context_in_pass(layer, key, value)
        outputs = []
        for bundle, (q, k, v) in zip(bundles, pieces, strict=True):
            if past := [packed_here.get(a) or self._context[a, layer] for a in bundle.ancestors]:
                k = torch.cat([*(keys for keys, _ in past), k], 2)
                v = torch.cat([*(values for _, values in past), v], 2)
            outputs.append(bundle.attend(q, k, v, variant).transpose(1, 2))
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def convolve(self, name: Recurrent, x: Tensor, taps: Tensor) -> Tensor:
        out, finals = self._tree.convolve(x, taps, partial(self._initial, name))
        self._record(name, {segment: (state,) for segment, state in finals.items()})
        return out

    def recur(self, name: Recurrent, inputs: DeltaInputs, rule: DeltaRule) -> Tensor:
        out, finals = self._tree.recur(inputs, rule, partial(self._initial, name))
        self._record(name, {segment: (state,) for segment, state in finals.items()})
        return out

    @cached_property
    def _tree(self) -> TokenTree:
        return TokenTree(self._segments, self._device, self._kernels)

    def _initial(self, name: Recurrent, parent: Segment | None) -> Tensor:
        if parent is None:
            return self._states.recurrent[name].to(self._device)
        return self._context[parent, name][0]

    def _record(self, name: State, states: Mapping[Segment, tuple[Tensor, ...]]) -> None:
        """Take one layer's state for each segment. Only a pass over prompts keeps them."""

    def _bundled(self, as_trees: bool) -> list["Bundle"]:
        # A tree kernel skips what a mask would discard, so it takes all siblings in one call.
        if as_trees not in self._bundles:
            self._bundles[as_trees] = bundles = list[Bundle]()
            for (_, sees_ahead), siblings in groupby(self._segments, self._kind_of):
                kernel = self._kernels.tree_attention if as_trees and not sees_ahead else None
                limit = sys.maxsize if kernel else self._bundle_tokens
                parts = batches(siblings, lambda segment: len(segment.ids), limit)
                bundles += (Bundle(part, kernel, sees_ahead=sees_ahead) for part in parts)
        return self._bundles[as_trees]

    def _kind_of(self, segment: Segment) -> tuple[Segment | None, bool]:
        """Return its parent, and whether some of its tokens attend to later ones."""
        holds_image = any(media.end > segment.start for media in segment.media)
        return segment.parent, self._images_see_ahead and holds_image

    def _context_in_pass(
        self, layer: int, key: Tensor, value: Tensor
    ) -> dict[Segment, tuple[Tensor, Tensor]]:
        """Return the keys and values of any ancestors that are in this same pass."""
        return {}


class _HaveAllStates(Exception):
    """Ends a prompt's forward pass from inside a block."""


class PromptLayout(PackedLayout):
    """The layout of a pass over prompts, which records their context for later passes."""

    def __init__(self, policy: Policy, segments: Sequence[Segment], context: Context) -> None:
        super().__init__(policy, segments, context)
        self._last = policy.states.last if policy.may_cut_short else None
        self._kept: Context | None = {}

    def release(self) -> Context:
        """Return the recorded context, and stop recording.

        A checkpointed graph refers to this layout, so keeping its tensors would make a cycle.
        """
        kept, self._kept = self._kept, None
        return kept or {}

    def _context_in_pass(
        self, layer: int, key: Tensor, value: Tensor
    ) -> dict[Segment, tuple[Tensor, Tensor]]:
        sizes = [len(segment.ids) for segment in self._segments]
        pairs = zip(_split_tokens(key, sizes), _split_tokens(value, sizes), strict=True)
        by_segment = dict(zip(self._segments, pairs, strict=True))
        self._record(layer, by_segment)
        return by_segment

    def _record(self, name: State, states: Mapping[Segment, tuple[Tensor, ...]]) -> None:
        if self._kept is not None:
            self._kept |= {(segment, name): tensors for segment, tensors in states.items()}
        if name == self._last:
            raise _HaveAllStates


def _split_tokens(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return x.split_with_sizes(sizes, 2) if len(sizes) > 1 else [x]


class Bundle:
    """Sibling segments that share one call to attention."""

    def __init__(
        self, segments: Sequence[Segment], kernel: TreeAttention | None, *, sees_ahead: bool = False
    ) -> None:
        """With `sees_ahead`, an image's tokens all attend to one another, which needs a mask."""
        self._sees_ahead = sees_ahead
        self.ancestors = segments[0].ancestors
        self.length = sum(len(segment.ids) for segment in segments)
        self._segments = segments
        self._paths = joined_paths(segments)
        self._past = segments[0].start
        self._masks: dict[int | None, Tensor] = {}
        self._tree = kernel and (kernel, tree_places(self._past, self._paths, _positions(segments)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        """Return [1, heads, tokens, dim]. Keys and values hold the ancestors' tokens first."""
        window = variant.window if (variant.window or 0) < key.shape[2] else None
        if self._tree:
            kernel, places = self._tree
            return kernel(query, key, value, places, variant.scale, window)
        on_cpu = query.device.type == "cpu"
        if variant.softcap or variant.sinks is not None:
            # No fused kernel has these. Recomputing keeps the scores out of memory.
            mask = self._mask(window, query)
            out: Tensor = checkpoint(
                _unfused, query, key, value, mask, variant, use_reentrant=False
            )
            return out

        if not on_cpu:  # GPU kernels that take a mask do not take grouped heads.
            key, value = _repeat_heads(query, key), _repeat_heads(query, value)
        fused = partial(F.scaled_dot_product_attention, scale=variant.scale, enable_gqa=on_cpu)
        causal = len(self._paths) == 1 and window is None and not self._sees_ahead
        if causal and self._past <= self.length // 4:
            # Blank queries for a short past let the kernel skip everything above the diagonal.
            query = F.pad(query, (0, 0, self._past, 0)) if self._past else query
            return fused(query, key, value, is_causal=True)[:, :, self._past :]
        if causal and query.is_cuda:  # Flash attention takes this one without building it.
            mask = causal_lower_right(self.length, key.shape[2])
        else:
            mask = self._mask(window, query)
        return fused(query, key, value, mask)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """Return the additive mask [tokens, past + tokens], which is built once for all layers."""
        if window not in self._masks:
            related = torch.ones(self.length, self._past + self.length, dtype=torch.bool)
            within_bundle = related[:, self._past :].fill_(False)
            for path in map(torch.tensor, self._paths):
                within_bundle[path[:, None], path] = True
            at = torch.tensor([*range(self._past), *_positions(self._segments)], device=like.device)
            query_at = at[self._past :, None]
            visible = related.to(like.device) & (at <= query_at)
            for span in self._image_spans() if self._sees_ahead else ():
                visible[:, self._past :][span, span] = True
            if window is not None:
                visible &= at > query_at - window
            self._masks[window] = additive_mask(visible, like.dtype)
        return self._masks[window]

    def _image_spans(self) -> Iterator[slice]:
        """Yield each image's tokens, as places among the bundle's."""
        first = 0
        for segment in self._segments:
            for media in segment.media:
                start, end = (max(0, at - self._past) for at in (media.start, media.end))
                yield slice(first + start, first + min(end, len(segment.ids)))
            first += len(segment.ids)


def _unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, variant: Variant) -> Tensor:
    scores = query.float() @ _repeat_heads(query, key).mT.float()
    return variant.probabilities(scores, mask).to(value.dtype) @ _repeat_heads(query, value)


def _repeat_heads(query: Tensor, shared: Tensor) -> Tensor:
    repeats = query.shape[1] // shared.shape[1]
    return shared.repeat_interleave(repeats, 1) if repeats > 1 else shared
