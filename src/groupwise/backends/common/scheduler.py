"""Continuous batching over the paged KV cache: which requests decode, and what each still lacks.

The scheduler decides in plain Python, and a back end's `Runner` computes. A request's last token
is the input of its first decoding step, so a prefill is needed only for the tokens before that.

When a constraint forces tokens, the row leaves the batch and enters again at once, with those
tokens as part of its prefix. They are then prefilled like a prompt's, once for all rows that agree.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from groupwise.backends.common.block_manager import (
    START,
    BlockManager,
    Lease,
    Slots,
    State,
)
from groupwise.backends.common.packing import Segment, shared_prefix
from groupwise.backends.common.planner import SamplingPlan
from groupwise.backends.sampler import Request
from groupwise.types import EpisodeId, ModelInput

T = TypeVar("T")

Moves = list[tuple[int, int]]
"""Rows that change their number, as (from, to)."""


class Row:
    """A request that is being decoded. Rows are numbered from 0 with no gaps."""

    def __init__(self, request: Request, lease: Lease) -> None:
        self.request, self.lease = request, lease
        self.prompt_slots = lease.slots[: len(request.prompt) - 1]
        self._spans: tuple[int, Slots] = 0, lease.slots
        self._entered_with = len(request.ids)

    @property
    def slots(self) -> Slots:
        return self.lease.slots

    @property
    def length(self) -> int:
        """How many of its tokens have keys and values, which is the position of `last_id`."""
        return len(self.request.input) - 1 + len(self.request.ids)

    @property
    def unread(self) -> int:
        """By how many tokens `length` is too high, since they were forced after it entered."""
        return self.request.just_forced if len(self.request.ids) > self._entered_with else 0

    @property
    def last_id(self) -> int:
        return (self.request.ids or self.request.input.ids)[-1]

    @property
    def spans(self) -> Slots:
        """[spans, 2]: the first slot and the length of each run of consecutive slots."""
        if self._spans[0] != len(slots := self.slots):
            starts = np.flatnonzero(np.diff(slots, prepend=slots[0]) != 1)
            lengths = np.diff(starts, append=len(slots))
            self._spans = len(slots), np.stack([slots[starts], lengths], 1)
        return self._spans[1]


class DuplicateRows(NamedTuple):
    """Rows that have read and written the same so far, and so need the model only once."""

    leaders: list[int]
    """One row for each distinct sequence."""
    leader_of: list[int]
    """For each row, the index of its sequence in `leaders`."""


def find_duplicates(rows: Sequence[Row]) -> DuplicateRows | None:
    """None if every row is different."""
    numbers: dict[tuple[object, ...], int] = {}
    leader_of = [numbers.setdefault(_identity(row), len(numbers)) for row in rows]
    if len(numbers) == len(rows):
        return None
    return DuplicateRows([leader_of.index(number) for number in range(len(numbers))], leader_of)


def _identity(row: Row) -> tuple[object, ...]:
    input = row.request.input
    return _slot_before(row.slots, len(input) - 1), input.ids[-1], input.media, *row.request.ids


def _slot_before(slots: Slots, position: int) -> int:
    return int(slots[position - 1]) if position else START


@dataclass
class Prefill:
    """A tree of tokens to compute. A parent that is not among `segments` is cached already."""

    segments: list[Segment] = field(default_factory=list)
    """Parents come before their children, and siblings together."""
    slots: dict[Segment, Slots] = field(default_factory=dict)
    """For those segments and their parents."""
    states: dict[Segment, State] = field(default_factory=dict)
    """A hybrid's, after each cached parent. The runner adds those after `segments`."""
    for_learner: ModelInput | None = None
    """What the one segment holds, if the learner is to go on from this pass and its graph."""


class Runner(Protocol):
    """A model and the tensors of its KV cache."""

    is_hybrid: bool
    """Whether it has recurrent layers, and so can go on only from where a state was kept."""
    decodes_in_pages: bool
    """Whether a row's new tokens go straight into its pages, and not only at `unseat`."""
    burst: int
    """The most steps between visits from the host. A row that ends within them runs on."""

    def weights_stamp(self) -> object:
        """A value that changes when the weights do."""

    def reserve(self, plan: SamplingPlan, kept_pages: int) -> None:
        """Grow the cache to the plan's size. The rows and the first `kept_pages` pages stay."""

    def release(self) -> None:
        """Give the cache's memory back."""

    def running(self, plan: SamplingPlan) -> AbstractContextManager[None]:
        """What surrounds the calls below, except a prefill for the learner."""

    def prefill(self, work: Prefill) -> None: ...

    def seat(self, first: int, rows: Sequence[Row], states: Sequence[State]) -> None:
        """Make rows ready to decode, as the numbers from `first` on."""

    def decode(self, rows: Sequence[Row], steps: int) -> None:
        """Append that many tokens to each row's request."""

    def unseat(self, number: int, row: Row) -> State:
        """See that a finished row's pages hold all its tokens, and return its state."""

    def move(self, moves: Moves) -> None: ...


class _Paused(NamedTuple):
    """Keeps an episode's turns from being evicted."""

    lease: Lease
    state: State


class Scheduler:
    """Lets finished and cancelled requests leave the batch, and waiting ones enter."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.rows: list[Row] = []
        self.blocks = BlockManager()
        self._waiting: deque[Request] = deque()
        self._weights_stamp: object = None
        self._paused: dict[EpisodeId, _Paused] = {}
        """The episodes that are between two turns, from the one that has waited longest."""
        self._most_paused = 0
        self._learners_prefix: ModelInput | None = None
        """What the runner holds a pass over for the learner."""

    @property
    def requests(self) -> list[Request]:
        """All that are decoding or waiting."""
        held = dict.fromkeys([*(row.request for row in self.rows), *self._waiting])
        return [request for request in held if not request.done()]

    def add(self, requests: Sequence[Request]) -> None:
        """An episode's later turns go first, while its earlier ones are still cached."""
        self._waiting.extendleft(r for r in reversed(requests) if r.params.is_later_turn)
        self._waiting.extend(r for r in requests if not r.params.is_later_turn)

    def end_episode(self, episode: EpisodeId) -> None:
        """Let an episode's turns be evicted."""
        if paused := self._paused.pop(episode, None):
            self.blocks.release(paused.lease)

    def clear(self) -> None:
        """Empty the cache. A request that was decoding waits again, and keeps its tokens."""
        self._waiting, self.rows = deque(self.requests), []
        self.blocks, self._learners_prefix = BlockManager(), None
        self._paused, self._most_paused = {}, 0
        self.runner.release()

    @contextmanager
    def running(self, plan: SamplingPlan) -> Iterator[None]:
        """What has to surround `step`. What is cached stays, unless the weights have changed."""
        if (stamp := self.runner.weights_stamp()) != self._weights_stamp:
            self._weights_stamp = stamp
            self.clear()
        self.runner.reserve(plan, self.blocks.touched)
        self._plan, self.blocks.capacity = plan, max(self.blocks.capacity, plan.pages)
        self._most_paused = max(self._most_paused, plan.episodes)
        if plan.reuses_prefix:
            self._prefill_for_learner()
        else:
            self._learners_prefix = None
        with self.runner.running(plan):
            yield

    def step(self) -> None:
        """Let requests in, decode a burst of tokens, and let those out that have ended."""
        self._retire()  # Some may have been cancelled meanwhile.
        self._admit()
        if not (rows := self.rows):
            return
        steps = self._burst([row.request for row in rows])
        for row in rows if self.runner.decodes_in_pages else ():
            self.blocks.extend(row.lease, row.length + steps)
        self.runner.decode(rows, steps)
        self._retire()

    def generate(self, requests: Sequence[Request], plan: SamplingPlan) -> None:
        """Write these requests to their ends under one fixed plan, and empty the cache."""
        self.add(requests)
        with self.running(plan):
            while self.requests:
                self.step()
        self.clear()

    def _burst(self, requests: Sequence[Request]) -> int:
        """Return how many steps to decode. A row keeps their tokens only while its mask holds."""
        # A row that ran on too far could drop those keys, but not undo a recurrent state.
        if self.runner.is_hybrid and any(r.params.may_continue or r.mask for r in requests):
            return 1
        return self.runner.burst if any(request.keeps_mask for request in requests) else 1

    def _admit(self) -> None:
        plan, first = self._plan, len(self.rows)
        # A prefill reads every weight, so a new prompt waits until there are several free rows.
        takes_prompts = plan.width - first >= plan.width // 8
        while self._waiting and len(self.rows) < plan.width:
            if not (request := self._waiting[0]).done():
                if not (takes_prompts or request.params.is_later_turn or request.has_sampled):
                    break
                if not (lease := self._acquire(request)):
                    break
                self.rows.append(Row(request, lease))
            self._waiting.popleft()
        if admitted := self.rows[first:]:
            self._prefill(admitted)
            ends = [_slot_before(row.slots, row.length) for row in admitted]
            self.runner.seat(first, admitted, list(map(self.blocks.state_at, ends)))
            for row in admitted if self.runner.is_hybrid else ():
                self.blocks.demote_states(row.slots[len(row.prompt_slots) : row.length])
        self.blocks.trim(plan.prompt_pages, max(0, plan.states - len(self._paused)))

    def _acquire(self, request: Request) -> Lease | None:
        """Return the pages for a request, or None if it has to wait for a row to finish."""
        prefix, episode = request.context.keys[:-1], request.params.episode
        writes_to_pages = self.runner.decodes_in_pages or request.params.may_continue
        room = request.room if writes_to_pages else 0
        if (paused := self._paused.get(episode)) and self.runner.is_hybrid:
            self.blocks.keep_state(int(paused.lease.slots[-1]), paused.state)
        while not (lease := self.blocks.acquire(prefix, room)) and self._paused and not self.rows:
            self.end_episode(next(iter(self._paused)))  # Its tool might take any time.
        if not (lease or self.rows):  # The prefix lies scattered over more pages than are planned.
            self.blocks.trim(0, 0)
            lease = self.blocks.acquire(prefix, room)
            assert lease, "The plan has no room for one request."
        if lease:
            self.end_episode(episode)
        return lease

    def _prefill(self, rows: Sequence[Row]) -> None:
        """Compute what the rows' prefixes lack. A token that several have is computed once."""
        work = Prefill()
        by_last_slot: dict[int, Segment] = {}
        # A segment ends where a prefix does, and where a later prefix parts from it.
        last_slots = [
            _slot_before(row.slots, length)
            for row in rows
            for length in (row.lease.cached, row.length)
        ]
        for row in rows:
            context, slots = row.request.context, row.slots[: row.length]
            if not row.length or int(slots[-1]) in by_last_slot:
                continue
            start = self._known_length(row, by_last_slot.keys())
            if start and (last := _slot_before(slots, start)) not in by_last_slot:
                by_last_slot[last] = cached = _segment(context, 0, start, None)
                work.slots[cached], work.states[cached] = slots[:start], self.blocks.state_at(last)
            for end in _lengths_ending_in(slots, last_slots):
                if end > start:
                    parent = by_last_slot.get(_slot_before(slots, start))
                    segment = _segment(context, start, end, parent)
                    by_last_slot[int(slots[end - 1])] = segment
                    work.segments.append(segment)
                    work.slots[segment], start = slots[start:end], end
        numbers = {segment: number for number, segment in enumerate([None, *work.slots])}
        work.segments.sort(key=lambda segment: numbers[segment.parent])
        self._compute(work)

    def _known_length(self, row: Row, planned_slots: Collection[int]) -> int:
        """How much of a row's prefix is cached, or is being computed for an earlier row.

        A hybrid needs a state there too. It will have one at each of `planned_slots`.
        """
        if not self.runner.is_hybrid:
            return row.lease.cached
        slots = row.slots[: row.length]
        return max([0, *self.blocks.states_along(slots), *_lengths_ending_in(slots, planned_slots)])

    def _prefill_for_learner(self) -> None:
        """Compute the prefix that all prompts share as one segment, even if it is cached."""
        prefix, held = shared_prefix([r.input for r in self.requests]), self._learners_prefix
        if held and prefix.prefix(len(held)) == held:  # These are more prompts for the same step.
            return
        if lease := self.blocks.acquire(prefix.keys, 0):
            segment = _segment(prefix, 0, len(prefix), None)
            self._compute(Prefill([segment], {segment: lease.slots}, for_learner=prefix))
            self.blocks.release(lease)
            self._learners_prefix = prefix

    def _compute(self, work: Prefill) -> None:
        if work.segments:
            self.runner.prefill(work)
        for segment in work.segments if self.runner.is_hybrid else ():
            self.blocks.keep_state(int(work.slots[segment][-1]), work.states[segment])

    def _retire(self) -> None:
        stays = [not (row.request.done() or row.unread) for row in self.rows]
        for number, row in enumerate(self.rows):
            if stays[number]:
                continue
            if not row.request.done():
                self._requeue(number, row)
            elif row.request.params.may_continue and row.request.finish_reason == "stop":
                self._pause(number, row)
            else:
                self.blocks.release(row.lease)
        if moves := _compact(self.rows, stays):
            self.runner.move(moves)

    def _pause(self, number: int, row: Row) -> None:
        """Cache a finished turn, and hold it until its episode goes on or ends."""
        episode = row.request.params.episode
        self.end_episode(episode)
        if paused := self._cache_row(number, row):
            self._paused[episode] = paused
        while len(self._paused) > self._most_paused:
            self.end_episode(next(iter(self._paused)))

    def _requeue(self, number: int, row: Row) -> None:
        """Cache a row whose constraint has forced tokens, and let it be the next to enter."""
        if paused := self._cache_row(number, row):
            if self.runner.is_hybrid:
                self.blocks.keep_state(int(paused.lease.slots[-1]), paused.state)
            self.blocks.release(paused.lease)
        self._waiting.appendleft(row.request)

    def _cache_row(self, number: int, row: Row) -> _Paused | None:
        """End a row's lease, and return a hold on all the tokens that the model has read."""
        written = row.request.context.keys[: row.length - row.unread]
        self.blocks.extend(row.lease, row.length)
        state = self.runner.unseat(number, row)
        self.blocks.release(row.lease, written)
        lease = self.blocks.acquire(written, 0)
        return _Paused(lease, state) if lease else None


def _lengths_ending_in(slots: Slots, last_slots: Collection[int]) -> list[int]:
    """The lengths of the prefixes of `slots` that end in one of `last_slots`, from the shortest."""
    lengths: list[int] = (np.flatnonzero(np.isin(slots, list(last_slots))) + 1).tolist()
    return lengths


def _segment(whole: ModelInput, start: int, end: int, parent: Segment | None) -> Segment:
    media = tuple(media for media in whole.media if media.start < end)
    return Segment(whole.ids[start:end], parent, [range(end - start)], media=media)


def _compact(items: list[T], keep: Sequence[bool]) -> Moves:
    """Remove items in place, filling each gap from the end."""
    size = sum(keep)
    gaps = [i for i in range(size) if not keep[i]]
    moves = list(zip((i for i in range(size, len(items)) if keep[i]), gaps, strict=True))
    for source, gap in moves:
        items[gap] = items[source]
    del items[size:]
    return moves
