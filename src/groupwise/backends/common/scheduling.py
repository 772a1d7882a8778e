"""Continuous batching in plain Python: which completions are being written, and where.

A *row* holds one completion in progress and a *slot* holds one prompt's keys and values. Both are
kept dense, so that a decoder always works on its first rows and slots. A completion that waits for
a tool is *parked*: it gives up its row, and keeps its slot.
"""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from groupwise.errors import UsageError
from groupwise.types import Completion, FinishReason, Interlude, Request, Sampling

T = TypeVar("T")

BLOCK = 128
"""A token's first random number picks a block of this many by their total, and its second a token
in that block: one pass over the vocabulary, and no long running sum."""

GRACE_SECONDS = 0.25
"""Decoding waits this long for a tool. So a quick one cannot change the batches' rounding."""
PARKED_VISITS = 8

Moves = list[tuple[int, int]]
"""(from, to) pairs."""


class DuplicateRows(NamedTuple):
    """Rows that have written the same so far, and so need the model only once."""

    leaders: list[int]
    """One row for each distinct sequence."""
    leader_of: list[int]
    """For each row, the index of its sequence in `leaders`."""


@dataclass(eq=False)
class TokenSequence:
    """A completion in progress: number `index` of request number `prompt`."""

    prompt: int
    index: int
    request: Request
    sampling: Sampling
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    mask: list[bool] = field(default_factory=list)
    """False for what it was given between its turns."""
    interlude: Interlude | None = None
    turn_start: int = 0

    def uniforms(self) -> npt.NDArray[np.float32]:
        """[max_tokens, 2] random numbers, the same wherever and whenever this is decoded."""
        generator = np.random.default_rng((*self.request.seed, self.index))
        return generator.random((self.request.max_tokens, 2), dtype=np.float32)

    def append(self, token: int, logprob: float) -> None:
        """Take the next token. One that comes after the end, or within a pause, is dropped."""
        if self.finish_reason or self.interlude:
            return
        if math.isnan(logprob):
            raise UsageError(
                "The model's output is not a number. If it has been training, it has diverged: "
                "lower learning_rate. Otherwise its weights are damaged, or need dtype=float32."
            )
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.mask.append(True)
        room, on_turn = self.request.max_tokens - len(self.ids), self.sampling.on_turn
        if not self.sampling.is_finished(self.ids[self.turn_start :] if on_turn else self.ids):
            self.finish_reason = None if room else "length"
        elif on_turn is None:
            self.finish_reason = "stop"
        else:
            self.interlude = on_turn((self.prompt, self.index), self.ids, room)

    def wake(self, seconds: float | None) -> bool:
        """If its interlude ends in that time, take what that gives. Ids are only ever appended."""
        assert self.interlude
        if not self.interlude.wait(seconds):
            return False
        given, self.interlude = self.interlude.ids, None
        self.ids += given
        self.logprobs += [0.0] * len(given)
        self.mask += [False] * len(given)
        self.turn_start, self.finish_reason = len(self.ids), None if given else "stop"
        return True

    def completion(self) -> Completion:
        assert self.finish_reason
        mask, version = tuple(self.mask), self.sampling.policy_version
        return Completion(tuple(self.ids), tuple(self.logprobs), mask, self.finish_reason, version)


def start_sequences(requests: Sequence[Request], sampling: Sampling) -> list[list[TokenSequence]]:
    return [
        [TokenSequence(prompt, index, request, sampling) for index in range(sampling.count)]
        for prompt, request in enumerate(requests)
    ]


class Scheduler:
    """Lets finished rows leave and waiting ones enter."""

    def __init__(
        self, sequences: Sequence[Sequence[TokenSequence]], width: int, slots: int
    ) -> None:
        self.rows: list[TokenSequence] = []
        self.slots: list[int] = []
        """The number of the prompt in each slot."""
        self._waiting = deque(sequence for group in sequences for sequence in group)
        self._parked: dict[TokenSequence, tuple[int, float]] = {}
        """With the visit and the time at which each paused."""
        self._woken: deque[TokenSequence] = deque()
        self._visits = 0
        self._width, self._max_slots = width, slots
        self._total = len(self._waiting)

    @property
    def busy(self) -> bool:
        return bool(self.rows or self._waiting or self._parked or self._woken)

    @property
    def fraction_done(self) -> float:
        begun = [*self.rows, *self._parked, *self._woken]
        finished = self._total - len(self._waiting) - len(begun)
        return (
            finished + sum(len(row.ids) / row.request.max_tokens for row in begun)
        ) / self._total

    def admit(self) -> tuple[range, range]:
        """Fill free rows. Returns the new rows, and the new slots, which need a prefill."""
        rows, slots = len(self.rows), len(self.slots)
        self._wake()
        while self._woken and len(self.rows) < self._width:
            self.rows.append(self._woken.popleft())
        # A prefill reads every weight, so wait until it can serve several rows.
        if self._width - rows >= self._width // 8:
            while self._waiting and len(self.rows) < self._width:
                if (prompt := self._waiting[0].prompt) not in self.slots:
                    if len(self.slots) == self._max_slots:
                        break
                    self.slots.append(prompt)
                self.rows.append(self._waiting.popleft())
        return range(rows, len(self.rows)), range(slots, len(self.slots))

    def _wake(self) -> None:
        """Several at once, since their results need a prefill too."""
        self._visits += 1
        parked, (oldest, _) = self._parked, min(self._parked.values(), default=(self._visits, 0))
        if 4 * len(parked) < len(self.rows) and self._visits - oldest < PARKED_VISITS:
            return
        idle = 0.0 if self.rows else 0.001
        for sequence, (_, since) in list(parked.items()):
            if sequence.wake(max(idle, since + GRACE_SECONDS - time.monotonic())):
                del parked[sequence]
                self._woken += [] if sequence.finish_reason else [sequence]

    def pausing(self) -> list[int]:
        """The rows that `retire` will park. An episode that has just ended is not among them."""
        for row in self.rows:
            if row.interlude and row.interlude.is_instant and not row.interlude.ids:
                row.wake(0)
        return [number for number, row in enumerate(self.rows) if row.interlude]

    def retire(self) -> tuple[Moves, Moves]:
        """Drop finished rows and unused slots. Returns the moves that close the gaps in each."""
        self._parked |= {
            row: (self._visits, time.monotonic()) for row in self.rows if row.interlude
        }
        row_moves = _compact(self.rows, [not (r.finish_reason or r.interlude) for r in self.rows])
        needed = {row.prompt for row in (*self.rows, *self._parked, *self._woken)}
        if self._waiting:
            needed.add(self._waiting[0].prompt)
        return row_moves, _compact(self.slots, [prompt in needed for prompt in self.slots])

    def duplicates(self) -> DuplicateRows | None:
        """None if every row is different."""
        sequences: dict[tuple[int, ...], int] = {}
        leader_of = [sequences.setdefault((r.prompt, *r.ids), len(sequences)) for r in self.rows]
        if len(sequences) == len(self.rows):
            return None
        return DuplicateRows([leader_of.index(index) for index in range(len(sequences))], leader_of)

    def cells(self) -> list[int]:
        """Each row's place in a grid of slots by completion index."""
        slot_of = {prompt: slot for slot, prompt in enumerate(self.slots)}
        return [slot_of[row.prompt] * row.sampling.count + row.index for row in self.rows]


def _compact(items: list[T], keep: Sequence[bool]) -> Moves:
    """Remove items in place, filling each gap from the end."""
    size = sum(keep)
    gaps = [i for i in range(size) if not keep[i]]
    moves = list(zip((i for i in range(size, len(items)) if keep[i]), gaps, strict=True))
    for source, gap in moves:
        items[gap] = items[source]
    del items[size:]
    return moves
