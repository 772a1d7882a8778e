"""Drive a decoder with the scheduler until every completion is written."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from groupwise.backends.common.packing import shared_prefix
from groupwise.backends.common.planner import SamplingPlan
from groupwise.backends.common.scheduling import Scheduler, TokenSequence
from groupwise.backends.pytorch.device import is_out_of_memory
from groupwise.backends.pytorch.generate.decoder import Decoder, Extent
from groupwise.backends.pytorch.generate.sampling_copy import merged_forwards
from groupwise.backends.pytorch.model.attention import grouped_attention
from groupwise.backends.pytorch.model.linear import Linears
from groupwise.backends.pytorch.model.packed import context_of
from groupwise.backends.pytorch.model.policy import Policy, overriding
from groupwise.backends.pytorch.model.prefix_reuse import PrefixReuse
from groupwise.errors import first_line
from groupwise.types import Progress, Request

log = logging.getLogger(__name__)

Step = Callable[[], None]
Recorder = Callable[[Step], Step]
"""Runs a step once, and returns something that repeats it on the same tensors."""


@dataclass
class FastGenerator:
    policy: Policy
    linears: Linears
    prefix_reuse: PrefixReuse
    burst: int = 1
    """Steps between visits from the host. A row that ends within a burst runs on to its end."""
    recorder: Callable[[], Recorder] | None = None
    """Makes the recorder for one decoder, where steps can be replayed."""

    def generate(
        self, sequences: Sequence[Sequence[TokenSequence]], plan: SamplingPlan, progress: Progress
    ) -> None:
        self.prefix_reuse.drop()  # What no learner came for would only take up room.
        # A row that ran on past its turn could drop those keys, but not undo a recurrent state.
        must_stop = self.policy.states.recurrent and sequences[0][0].sampling.on_turn
        try:
            (replace(self, burst=1) if must_stop else self)._write(sequences, plan, progress)
        except BaseException:
            self.prefix_reuse.drop()
            raise

    def _write(
        self, sequences: Sequence[Sequence[TokenSequence]], plan: SamplingPlan, progress: Progress
    ) -> None:
        policy, requests = self.policy, [group[0].request for group in sequences]
        prefix = shared_prefix([request.prompt_ids for request in requests])
        with grouped_attention(policy), overriding(self.linears.learning):
            decoder = Decoder(policy, requests, sequences[0][0].sampling, plan, prefix)
            if prefix and plan.reuses_prefix:
                decoder.open(self.prefix_reuse.compute(prefix))
            linears = self.linears
            fixed = (
                merged_forwards(policy, linears, plan.width) if plan.merged else linears.decoding()
            )
            with overriding(fixed):
                if prefix and not plan.reuses_prefix:
                    decoder.open(context_of(policy, [prefix], {}))
                self._decode(
                    decoder, Scheduler(sequences, plan.width, plan.slots), requests, progress
                )

    def _decode(
        self, decoder: Decoder, scheduler: Scheduler, requests: list[Request], progress: Progress
    ) -> None:
        advance = self._stepper(decoder, scheduler)
        tokens = 0
        while scheduler.busy:
            rows, slots = scheduler.admit()
            decoder.prefill({slot: requests[scheduler.slots[slot]] for slot in slots})
            for row in rows:
                sequence = scheduler.rows[row]
                decoder.start(row, scheduler.slots.index(sequence.prompt), sequence)
            decoder.seat(scheduler.cells())
            decoder.resume({row: scheduler.rows[row] for row in rows}, scheduler.slots)
            if not scheduler.rows:  # All are waiting for their tools.
                decoder.move(*scheduler.retire(), decoder.capacity)
                progress(tokens, scheduler.fraction_done)
                continue

            extent = self._extent(scheduler, decoder)
            for _ in range(self.burst):
                advance(extent)
            tokens -= sum(len(sequence.ids) for sequence in scheduler.rows)
            decoder.read(scheduler.rows, self.burst)
            tokens += sum(len(sequence.ids) for sequence in scheduler.rows)

            for row in scheduler.pausing():
                decoder.park(row, scheduler.rows[row])
            decoder.move(*scheduler.retire(), extent)
            progress(tokens, scheduler.fraction_done)

    def _extent(self, scheduler: Scheduler, decoder: Decoder) -> Extent:
        rows, capacity = scheduler.rows, decoder.capacity
        extent = Extent(
            rows=len(rows),
            slots=len(scheduler.slots),
            prompt_length=max(len(row.request.prompt_ids) for row in rows) - 1 - decoder.shared,
            own_length=max(len(row.ids) for row in rows) + self.burst,
        )
        if self.recorder:  # Round up, so that a few recordings serve every step.
            width, length = _power_of_two(max(extent.rows, 8)), max(extent.own_length, 128)
            extent = Extent(width, width + 1, capacity.prompt_length, _power_of_two(length))
        return Extent(*map(min, extent, capacity))

    def _stepper(self, decoder: Decoder, scheduler: Scheduler) -> Callable[[Extent], None]:
        if self.recorder is None:
            # The host can tell which rows are duplicates only if it has seen every token.
            return lambda extent: decoder.step(
                extent, scheduler.duplicates() if self.burst == 1 else None
            )
        record = self.recorder()
        recordings: dict[Extent, Step] = {}

        def advance(extent: Extent) -> None:
            if extent in recordings:
                recordings[extent]()
            else:
                recordings[extent] = record(lambda: decoder.step(extent))

        return advance


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class CudaGraphs:
    """Records steps as CUDA graphs, which launch all of a step's kernels at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._usable = True

    def __call__(self) -> Recorder:
        pool = torch.cuda.graph_pool_handle()  # Steps never overlap, so they can share memory.
        capturing = torch.cuda.Stream(self._device)  # The default may be on another device.

        def record(step: Step) -> Step:
            step()  # Also the warm-up that a capture needs. The capture itself runs nothing.
            if not self._usable:
                return step
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
            try:
                with torch.cuda.device(self._device), torch.cuda.graph(graph, pool, capturing):
                    step()
            except RuntimeError as error:
                torch.cuda.set_stream(stream)  # A failed capture leaves its own stream current.
                if is_out_of_memory(error):
                    raise
                self._usable = False
                log.warning(
                    "This model's decoding step cannot be captured as a CUDA graph (%s), so "
                    "sampling will be slower.",
                    first_line(error),
                )
                return step
            return graph.replay

        return record
