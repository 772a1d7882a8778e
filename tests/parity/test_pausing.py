"""Completions that pause for tools: exact, with no token computed twice, and none held up."""

import time
from collections import Counter
from dataclasses import replace

import pytest
import torch

from groupwise import Config
from groupwise.backends.common import scheduling
from groupwise.backends.common.packing import plan_passes
from groupwise.backends.pytorch.generate import decoder
from groupwise.types import Request, Sampling, TokenGroup, no_progress
from tests.helpers import tiny

SHARED = tuple(range(10, 40))
REQUESTS = [Request((*SHARED, *range(50, 52 + 3 * n)), 60, (n,)) for n in range(5)]


class Given:
    def __init__(self, ids, delay=0.0):
        self.ids, self._due = ids, time.monotonic() + delay
        self.is_instant = not delay and len(ids) % 2 == 0

    def wait(self, seconds):
        time.sleep(max(0, min(seconds, self._due - time.monotonic())))
        return time.monotonic() >= self._due


def on_turn(place, ids, room):
    result = tuple(range(60 + place[1], 62 + place[1] + len(ids) % 7))
    return Given(result if len(result) < room and len(ids) < 40 else ())


SAMPLING = Sampling(3, 1.0, lambda ids: ids[-1] % 5 == 0, on_turn=on_turn)


def narrow(backend, **limits):
    planner = backend.model.planner
    planner._limits = replace(planner._limits, **limits)


@pytest.mark.parametrize(
    ("kind", "options", "burst"),
    [
        ("llama", {}, 1),
        ("llama", {"cpu_kernels": False}, 4),
        ("gemma3_text", {}, 1),
        ("gpt_oss", {}, 1),
        ("qwen3_5_text", {}, 1),
        ("qwen3_5_text", {"cpu_kernels": False}, 4),
        ("qwen3_5_text", {"backend": "mlx"}, 4),
        ("lfm2", {}, 1),
        ("gemma4_text", {}, 1),
        ("gemma4_text", {"cpu_kernels": False}, 4),
        ("llama", {"backend": "mlx"}, 1),
        ("llama", {"backend": "mlx"}, 4),
    ],
)
def test_sampler_learner_and_plain_pass_agree_over_all_turns(kind, options, burst, monkeypatch):
    monkeypatch.setattr("groupwise.backends.common.planner.COPIED_PREFIX_TOKENS", 30 * burst**2)
    plain = tiny.model(kind)
    plain.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    backend = tiny.frozen(Config(model="model", **options))
    backend.model.generator = replace(backend.model.generator, burst=burst)
    narrow(backend, decode_width=4)

    groups = backend.sampler.start(REQUESTS, SAMPLING)(no_progress)
    tokens = [
        TokenGroup(r.prompt_ids, tuple(c.ids for c in g))
        for r, g in zip(REQUESTS, groups, strict=True)
    ]
    for request, group, learned in zip(
        REQUESTS, groups, backend.model.logprobs(tokens), strict=True
    ):
        for each, own in zip(group, learned, strict=True):
            mask = torch.tensor(each.loss_mask)
            assert (mask[:-1] & ~mask[1:]).sum() >= 1
            expected = tiny.own_logprobs(plain, request.prompt_ids, each.ids)[mask]
            for found in (each.logprobs, own):
                torch.testing.assert_close(torch.tensor(found)[mask], expected, atol=1e-4, rtol=0)


def test_sampling_prefills_no_token_twice(monkeypatch):
    backend, seen, original = tiny.backend(), Counter(), decoder.context_of

    def counting(policy, segments, context):
        for each in segments:
            before = tuple(token for part in each.ancestors for token in part.ids)
            seen.update(before + each.ids[: n + 1] for n in range(len(each.ids)))
        return original(policy, segments, context)

    monkeypatch.setattr(decoder, "context_of", counting)
    narrow(backend, decode_width=4)
    groups = backend.sampler.start(REQUESTS, SAMPLING)(no_progress)
    given = sum(each.loss_mask.count(False) for group in groups for each in group)
    own_parts = sum(len(each.prompt_ids) - 1 - len(SHARED) - 1 for each in REQUESTS)
    assert sum(seen.values()) == given + own_parts


def test_the_others_go_on_while_a_slow_tool_runs(monkeypatch):
    monkeypatch.setattr(scheduling, "GRACE_SECONDS", 0.0)
    slow, turns = Given((60, 61), delay=1000), Counter()

    def with_one_slow(place, ids, room):
        turns[place] += 1
        if place == (0, 0) and turns[place] == 1:
            return slow
        if len(turns) == 15 and max(turns.values()) > 2:
            slow._due = 0
        return on_turn(place, ids, room)

    backend = tiny.backend()
    late, prompt = (
        backend.sampler.start(REQUESTS, replace(SAMPLING, on_turn=each))(no_progress)
        for each in (with_one_slow, on_turn)
    )
    assert turns[0, 0] > 1
    assert [each.ids for each in late[1]] == [each.ids for each in prompt[1]]


def test_the_learner_sees_long_episodes_as_one_tree():
    start = tuple(range(100)) * 2
    group = TokenGroup((1,), tuple((*start, n, n) for n in range(4)))
    ((segment,),) = (each.segments for each in plan_passes([group], 512))
    assert len(segment.ids) == len(start) + 4 * 2
