"""The scheduler and the block manager, under a model whose every output shows all that it read."""

import zlib
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groupwise.backends.common.block_manager import PAGE, BlockManager, pages_for
from groupwise.backends.common.planner import SamplingPlan
from groupwise.backends.common.scheduler import Scheduler
from groupwise.backends.sampler import Request
from groupwise.types import Image, Media, ModelInput, SamplingParams, StopRule

STOP = 0
ROOMY = SamplingPlan(64, 4000, 200, 64, prompt_pages=4000, episodes=64, states=4000)


def next_token(history, params):
    """From few ids, so that rows often agree for a while."""
    return zlib.crc32(repr((tuple(history), params.index)).encode()) % 5


def alone(request):
    ids = []
    while len(ids) < request.params.max_tokens and ids[-1:] != [STOP]:
        ids.append(next_token([*request.input.ids, *ids], request.params))
    return ids


class Tracer:
    """A runner whose key for a token, and whose state after it, is the whole prefix."""

    decodes_in_pages = True

    def __init__(self, is_hybrid=False, burst=1):
        self.is_hybrid, self.burst, self.stamp = is_hybrid, burst, 0
        self.cache, self.states, self.prefilled, self.steps = {}, {}, Counter(), 0

    def weights_stamp(self):
        return self.stamp

    def reserve(self, plan, kept_pages):
        self.slots = plan.pages * PAGE

    def release(self):
        self.cache = {}

    def running(self, plan):
        return nullcontext()

    def read(self, slots):
        prefixes = [self.cache[slot] for slot in slots]
        whole = prefixes[-1] if prefixes else ()
        assert prefixes == [whole[: end + 1] for end in range(len(slots))]
        return whole

    def write(self, slot, prefix):
        assert 0 <= slot < self.slots
        self.cache[slot] = prefix

    def prefill(self, work):
        for segment in work.segments:
            past = self.read([slot for part in segment.ancestors for slot in work.slots[part]])
            assert not (self.is_hybrid and past) or work.states[segment.parent] == past
            for slot, token in zip(work.slots[segment], segment.ids, strict=True):
                self.write(slot, past := (*past, token))
                self.prefilled[past] += 1
            work.states[segment] = past

    def seat(self, first, rows, states):
        self.states |= {number: state or () for number, state in enumerate(states, first)}

    def decode(self, rows, steps):
        self.steps += steps
        for number, row in list(enumerate(rows)) * steps:
            if not row.request.done():
                past = self.read(row.slots[: row.length])
                assert not self.is_hybrid or self.states[number] == past
                self.states[number] = history = (*past, row.last_id)
                self.write(row.slots[row.length], history)
                row.request.append(next_token(history, row.request.params), -1.0)

    def unseat(self, number, row):
        return self.states[number] if self.is_hybrid else None

    def move(self, moves):
        for source, gap in moves:
            self.states[gap] = self.states[source]


def request(ids, max_tokens=6, **params):
    stop = StopRule(frozenset({STOP}))
    return Request(ModelInput(tuple(ids)), SamplingParams(max_tokens, stop=stop, **params))


def next_turn(turn, result):
    offset = turn.params.offset + len(turn.ids) + len(result)
    return Request(turn.context.extended(result), replace(turn.params, offset=offset))


def finish(scheduler, requests, plan=ROOMY):
    scheduler.add(requests)
    with scheduler.running(plan):
        while scheduler.requests:
            scheduler.step()


def assert_every_page_has_one_place(scheduler):
    blocks, leases = (
        scheduler.blocks,
        [x.lease for x in (*scheduler.rows, *scheduler._paused.values())],
    )
    cached = list(blocks._blocks.values())
    held = {slot // PAGE for lease in leases for slot in lease.slots}
    assert sorted([*blocks._freed, *held | {b.page for b in cached}]) == [*range(blocks.touched)]
    owned = [slot for lease in leases for slot in lease.slots[lease.prefix_length :]]
    owned += [slot for block in cached for slot in block.slots]
    assert len(owned) == len(set(owned))
    assert blocks.touched <= blocks.capacity
    holders = Counter(block for lease in leases for block in lease.blocks)
    assert all(block.references == holders[block] for block in cached)
    assert holders.keys() | blocks._unused.keys() == set(cached)
    assert blocks.available == blocks.capacity - len(held) - sum(x.promised for x in leases) >= 0


prompts = st.builds(
    lambda start, length, rest: (*[start] * length, *rest),
    st.integers(1, 2),
    st.sampled_from([0, 3, PAGE, PAGE + 1, 40]),
    st.lists(st.integers(1, 2), min_size=1, max_size=20),
)
actions = st.one_of(
    st.tuples(st.just("submit"), prompts, st.integers(1, 40), st.integers(1, 3), st.booleans()),
    st.tuples(st.just("continue"), st.integers(0, 99), st.lists(st.integers(1, 2), max_size=20)),
    st.tuples(st.sampled_from(["cancel", "end"]), st.integers(0, 99)),
    st.tuples(st.just("step"), st.integers(1, 8)),
    st.tuples(st.just("step"), st.integers(1, 8)),
)


@settings(max_examples=300, derandomize=True)
@given(
    script=st.lists(actions, min_size=4, max_size=30),
    plan=st.builds(
        SamplingPlan,
        width=st.integers(1, 9),
        pages=st.integers(14, 40),
        longest=st.just(200),
        prefill_tokens=st.just(64),
        prompt_pages=st.integers(0, 40),
        episodes=st.integers(0, 4),
        states=st.integers(0, 9),
    ),
    is_hybrid=st.booleans(),
    burst=st.sampled_from([1, 4]),
)
def test_any_order_of_submits_and_cancels_gives_the_same_tokens(script, plan, is_hybrid, burst):
    scheduler, requests = Scheduler(Tracer(is_hybrid, burst)), []
    with scheduler.running(plan):
        for action, *arguments in [*script, ("step", 4000)]:
            new = []
            if action == "submit":
                ids, most, count, continues = arguments
                new = [request(ids, most, index=i, may_continue=continues) for i in range(count)]
            elif action == "continue":
                turns = [r for r in requests if r.finish_reason and len(r.context) < 120]
                new = [next_turn(turns[arguments[0] % len(turns)], arguments[1])] if turns else []
            elif action == "cancel" and requests:
                requests[arguments[0] % len(requests)].cancel()
            elif action == "end" and requests:
                scheduler.end_episode(requests[arguments[0] % len(requests)].params.episode)
            for _ in range(arguments[0] if action == "step" else 0):
                scheduler.step()
                assert_every_page_has_one_place(scheduler)
                if not scheduler.requests:
                    break
            scheduler.add(new)
            requests += new

    for each in requests:
        expected = alone(each)
        assert each.ids == (expected[: len(each.ids)] if each.cancelled() else expected)
    for each in requests:
        scheduler.end_episode(each.params.episode)
    assert scheduler.blocks.available == plan.pages


@settings(max_examples=60, derandomize=True)
@given(inputs=st.lists(prompts, min_size=1, max_size=8), width=st.integers(1, 9))
def test_no_token_is_prefilled_twice_whenever_the_prompts_come(inputs, width):
    scheduler = Scheduler(runner := Tracer())
    for half in (inputs[::2], inputs[1::2]):
        group = [request(ids, index=index) for ids in half for index in range(2)]
        finish(scheduler, group, replace(ROOMY, width=width))
    assert runner.prefilled == Counter({ids[:n] for ids in inputs for n in range(1, len(ids))})


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_a_later_turn_computes_only_what_it_was_given(is_hybrid):
    scheduler = Scheduler(runner := Tracer(is_hybrid))
    turns = [request([3] * 20 + [n], 99, index=n, may_continue=True) for n in range(1, 5)]
    finish(scheduler, turns)
    assert runner.prefilled.total() == 20
    for rounds in (1, 2, 3):
        finish(scheduler, turns := [next_turn(turn, [7, 8, 9]) for turn in turns])
        assert runner.prefilled.total() == 20 + rounds * 4 * 3


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_an_episode_that_waits_outlasts_any_number_that_end(is_hybrid):
    scheduler, plan = (
        Scheduler(runner := Tracer(is_hybrid)),
        SamplingPlan(2, 30, 200, 64, episodes=2),
    )
    finish(scheduler, [slow := request([3] * 20, 99, may_continue=True)], plan)
    for number in range(1, 40):
        quick = request([4, number] * 9, 99, seed=(number,), may_continue=True)
        finish(scheduler, [quick], plan)
        scheduler.end_episode(quick.params.episode)
    before = runner.prefilled.total()
    finish(scheduler, [next_turn(slow, [7, 8, 9])], plan)
    assert runner.prefilled.total() - before == 3


def test_a_hybrid_keeps_its_state_where_prompts_part():
    scheduler = Scheduler(runner := Tracer(is_hybrid=True))
    for endings in ([1, 2], [3], [4]):
        finish(scheduler, [request([9] * 30 + [ending] * 3) for ending in endings])
    assert runner.prefilled.total() == 30 + 4 * 2


def test_what_old_weights_computed_is_dropped():
    scheduler = Scheduler(runner := Tracer())
    for runner.stamp in (0, 0, 1):
        finish(scheduler, [request([1] * 10)])
    assert set(runner.prefilled.values()) == {2}


def test_a_long_completion_does_not_hold_up_the_rest():
    lengths = [100] + [2] * 99
    requests = [Request(ModelInput((1,)), SamplingParams(length)) for length in lengths]
    finish(Scheduler(runner := Tracer()), requests, replace(ROOMY, width=4))
    assert runner.steps == 100  # Fixed batches of four would take 148.


def test_the_same_ids_for_other_media_are_not_shared():
    blocks, ids = BlockManager(20), (1, 2, *[9] * 20, 3)
    cat, dog = (
        ModelInput(ids, (Media(2, 20, Image(digest, 1, 1, "")),)) for digest in ("cat", "dog")
    )
    inputs = [cat, dog, ModelInput(ids), cat]
    assert [blocks.acquire(input.keys, 0).cached for input in inputs] == [0, 2, 2, 23]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    blocks, (old, new) = BlockManager(4), ((token,) * 2 * PAGE for token in (1, 2))
    for prefix in (old, new, (3,) * PAGE):
        blocks.release(blocks.acquire(prefix, 0))
    assert [blocks.acquire(prefix, 0).cached for prefix in (new, old)] == [2 * PAGE, PAGE]


def test_promised_pages_are_given_to_no_one_else():
    blocks = BlockManager(pages_for(100) + 1)
    lease = blocks.acquire((1, 2), 100)
    assert blocks.acquire((3,), 0) is None
    blocks.release(lease)
    assert blocks.acquire((3,), 100)
