"""How many bytes a model holds, and how many more it takes to sample and to learn."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from groupwise.types import Shape

FLOAT32 = 4


class Cost(NamedTuple):
    """The bytes that a phase takes."""

    total: int
    burst: int
    """The part of `total` that can be allocated between two calls to `Planner.watch`."""


class ImageCosts(NamedTuple):
    """The bytes that images take."""

    features_per_token: int = 0
    encoding: Callable[[int], int] = lambda _: 0
    """For a moment, to encode an image of so many tokens."""


@dataclass(frozen=True)
class MemoryModel:
    """What a model costs in bytes, measured on the model itself."""

    resident: int
    """Held throughout: the process, the weights, the gradients and the optimiser."""
    sampling_copy: int
    """Merged weights for sampling, or 0 where they would not be exact."""
    cache_per_token: int
    """Keys and values in all blocks."""
    block_per_token: int
    """What one block keeps for its backward pass."""
    hidden_per_token: int
    trained_blocks: int
    vocabulary: int
    shares_prompts: bool
    """False on the plain path, where each completion carries its own copy of the prompt."""
    slack: float = 0.0
    """What the allocator may hold in the gaps between tensors, as a share of them."""

    rows_copy_prompts: bool = False
    """Whether each row holds a copy of its prompt's keys and values, though computed once."""
    block_per_pair: int = 0
    """What one block keeps for each query and key, where attention is not fused."""
    recomputed_per_pair: int = 0
    """What unfused attention takes for each query and key, where only one block's exists."""

    head_copies: int = 3
    """How many arrays the size of a chunk of logits exist at once."""
    state_per_row: int = 0
    """The states of all recurrent layers, for one sequence."""
    unallocated: int = 0
    """The part of `resident` that a new learner has yet to allocate, such as AdamW's moments."""
    weight_temporaries: int = 0
    """Arrays of a weight's size that a pass makes and frees, such as a trained head's gradient."""
    is_watched: bool = False
    """Whether the back end calls `Planner.watch` after each block, and not only between passes."""
    images: ImageCosts = field(default_factory=ImageCosts)

    def encoding(self, shape: Shape) -> int:
        return (
            self.with_slack(self.images.encoding(shape.image_tokens)) if shape.image_tokens else 0
        )

    def with_slack(self, size: int) -> int:
        return int(size * (1 + self.slack))

    def compiled(self, sampled: set[Shape]) -> int:
        """Return the main memory for code that is compiled to learn, and to sample such shapes."""
        return 0

    def sampling(self, shape: Shape, width: int, cached: int, in_flight: int, states: int) -> Cost:
        """Return the cost of decoding `width` rows.

        The cache has `cached` tokens and `states` recurrent states, and a prefill takes up to
        `in_flight` tokens.
        """
        keys = max(in_flight, shape.prompt_length) if self.shares_prompts else shape.prompt_length
        per_token = self.block_per_token + keys * (self.block_per_pair + self.recomputed_per_pair)
        passing = self.with_slack(in_flight * per_token) + 3 * width * self.vocabulary * FLOAT32
        passing += states * self.state_per_row + self.encoding(shape)
        total = cached * self.cache_per_token + passing
        # The cache takes memory where it is first written: by a prefill, or by each row's token.
        burst = min(total, passing + (in_flight + width) * self.cache_per_token)
        return Cost(total, burst if self.is_watched and self.shares_prompts else total)

    def learning(self, shape: Shape, size: int, chunk: int, checkpointing: bool) -> Cost:
        """Return the cost of micro-batches of `size` tokens, with `chunk` logits at a time."""
        tokens, pairs, logits, beside = self._pass(shape, size, chunk, checkpointing)
        kept = tokens * self.block_per_token + pairs * self.block_per_pair
        # Beside what every block keeps, one block's activations and their gradients are in flight.
        burst = 2 * kept + pairs * self.recomputed_per_pair + self.head_copies * logits * FLOAT32
        kept = tokens * self.hidden_per_token if checkpointing else kept
        total = self.with_slack(self.trained_blocks * kept + burst + beside)
        passing = self.weight_temporaries + self.encoding(shape)
        return Cost(total + passing, (burst if self.is_watched else total) + passing)

    def _pass(self, shape: Shape, size: int, chunk: int, checkpointing: bool) -> "PassSize":
        rows, length = shape.prompts * shape.group_size, shape.completion_length
        if not self.shares_prompts:  # Shorter rows than the longest fill a micro-batch better.
            whole = shape.prompt_length + length
            tokens = max(whole, min(shape.group_size * whole, size))
            scored = max(length, min(shape.group_size * length, size - shape.shared_length))
            return PassSize(tokens, tokens * whole, scored * self.vocabulary)

        if self.rows_copy_prompts:  # Such a back end learns from one group at a time.
            shape, rows = replace(shape, prompts=1), shape.group_size
        rest = shape.prompt_length - shape.shared_length
        prompts = shape.shared_length + max(rest, min(shape.prompts * rest, size))
        completions = max(length, min(rows * length, size))
        # Each call to attention keeps a copy of its prompt's keys and values.
        calls = min(rows, math.ceil(completions / max(length, 128)))
        calls = rows if self.rows_copy_prompts else calls
        copies = 0 if checkpointing else calls * shape.prompt_length
        # A prompt has its state three times, as it has its keys. A completion starts from a copy.
        states = 3 * (shape.prompts + 1) + 2 * min(rows, completions)
        return PassSize(
            tokens=prompts + completions,
            pairs=prompts**2 + completions * (shape.prompt_length + length),
            logits=min(chunk, completions * self.vocabulary),
            # The policy's keys and values, their gradients, and the reference's.
            context=(3 * prompts + copies) * self.cache_per_token + states * self.state_per_row,
        )


class PassSize(NamedTuple):
    """The most that a learning pass and its ancestors hold at once."""

    tokens: int
    pairs: int
    """Of a query and a key."""
    logits: int
    context: int = 0
    """Bytes of prompts' keys, values and states."""
