"""A decoding step through all the blocks of a Llama or a close relative, in ten launches each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from groupwise.backends.common.scheduler import Row
from groupwise.backends.pytorch.kernels.cuda.decode_attention import PieceTables, Reader, attend
from groupwise.backends.pytorch.kernels.cuda.decode_linear import Projection, add_and_norm, swiglu
from groupwise.backends.pytorch.kernels.cuda.decode_rotary import rotate_and_store
from groupwise.backends.pytorch.kernels.operations import BlockWeights, DecodeStep
from groupwise.backends.pytorch.kernels.paged_attention import Table


class _Block:
    def __init__(self, weights: BlockWeights) -> None:
        query, key, value, output, gate, up, down = weights.linears
        self.attention_in = Projection([query, key, value])
        self.attention_out = Projection([output])
        self.mlp_in, self.mlp_out = Projection([gate, up]), Projection([down])
        self.attention_gain, self.mlp_gain, *head_gains = weights.gains
        self.head_gains = torch.stack(head_gains) if head_gains else None
        self.epsilon, self.variant = weights.epsilon, weights.variant


class TritonBlocks:
    def __init__(self, blocks: Sequence[BlockWeights]) -> None:
        self._blocks = list(map(_Block, blocks))
        query, key, *_ = blocks[0].linears
        self._tables = PieceTables(len(query.weight) // len(key.weight))

    def tables(
        self, rows: Sequence[Row], steps: int, spare_slot: int, padded_rows: int | None
    ) -> Sequence[Table]:
        readers = [
            Reader(row.prompt_slots, row.slots[len(row.prompt_slots) : row.length + steps])
            for row in rows
        ]
        return self._tables(readers, padded_rows)

    def run(
        self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, step: DecodeStep
    ) -> Tensor:
        with torch.cuda.device_of(x):
            return self._run(x, cos, sin, keys, values, step)

    def _run(
        self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, step: DecodeStep
    ) -> Tensor:
        residual, update = x.float(), None
        for block, k, v in zip(self._blocks, keys, values, strict=True):
            epsilon = block.epsilon
            residual, normed = add_and_norm(residual, update, block.attention_gain, epsilon)
            queries = rotate_and_store(
                block.attention_in(normed), block.head_gains, epsilon, cos, sin, k, v, step.writes
            )
            mixed = attend(queries, k, v, step.positions, step.tables, block.variant)
            update = block.attention_out(mixed)
            residual, normed = add_and_norm(residual, update, block.mlp_gain, epsilon)
            update = block.mlp_out(swiglu(block.mlp_in(normed)))
        residual, _ = add_and_norm(residual, update, block.mlp_gain, epsilon)  # For the sum alone.
        return residual.to(x.dtype)
