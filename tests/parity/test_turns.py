"""Trajectories of several calls: exact, with no token computed twice, and none held up."""

import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch

from groupwise import Config
from groupwise.algorithm.branches import completion_logprobs
from groupwise.backends.common.packing import plan_passes
from groupwise.backends.pytorch.generate import runner
from groupwise.backends.pytorch.kernels import paged_attention
from groupwise.rollout.episodes import driver
from groupwise.rollout.trajectory import ModelCall, Trajectory
from groupwise.system.calls import Call, Worker
from groupwise.types import (
    Group,
    Image,
    Media,
    ModelInput,
    ModelOutput,
    Problem,
    SamplingParams,
    StopRule,
    TokenGroup,
    no_progress,
)
from tests.helpers import tiny

SHARED = tuple(range(10, 40))
PROMPTS = [ModelInput((*SHARED, *range(50 + n, 52 + 4 * n))) for n in range(5)]
PARAMS = SamplingParams(60, stop=StopRule(frozenset(range(0, 200, 5))), may_continue=True)


def play(sampler, tool=lambda number, index, turn: Call(lambda: None, None, None)):
    """Three episodes on each prompt, whose turns are answered until they have 40 tokens."""

    async def episode(number, index, calls):
        input = PROMPTS[number]
        while (used := len(input) - len(PROMPTS[number])) < 40:
            turn = replace(PARAMS, max_tokens=60 - used, offset=used, seed=(number,), index=index)
            output = (await driver.until(sampler.submit(input, turn))).result()
            calls.append(ModelCall(input, output))
            await driver.until(tool(number, index, len(calls)))
            input = input.extended((*output.ids, *range(60 + index, 62 + index + used % 7)))
        sampler.end_episode(turn.episode)

    calls = [[[] for _ in range(3)] for _ in PROMPTS]
    episodes = [episode(n, i, own) for n, group in enumerate(calls) for i, own in enumerate(group)]
    driver.play_together(episodes, sampler, no_progress)
    return [
        Group(
            Problem(""), prompt.ids, tuple(Trajectory(own).completion(prompt, 0) for own in group)
        )
        for prompt, group in zip(PROMPTS, calls, strict=True)
    ]


def narrow(backend, **limits):
    planner = backend.model.planner
    planner._limits = replace(planner._limits, **limits)
    backend.sampler.episode_limit = 2 * limits["decode_width"]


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
@pytest.mark.slow
def test_sampler_learner_and_plain_pass_agree_over_all_turns(kind, options, burst, monkeypatch):
    monkeypatch.setattr(paged_attention, "REPEATED_PREFIX_TOKENS", 30 * burst**2)
    plain = tiny.model(kind)
    plain.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    backend = tiny.frozen(Config(model="model", **options))
    backend.sampler.scheduler.runner.burst = burst
    narrow(backend, decode_width=4)

    groups = play(backend.sampler)
    for group, learned in zip(
        groups, completion_logprobs(backend.model.logprobs, groups), strict=True
    ):
        for each, own in zip(group.completions, learned, strict=True):
            mask = torch.tensor(each.loss_mask)
            assert (mask[:-1] & ~mask[1:]).sum() >= 1
            expected = tiny.own_logprobs(plain, group.prompt_ids, each.ids)[mask]
            for found in (each.logprobs, own):
                torch.testing.assert_close(torch.tensor(found)[mask], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("width", [4, 64])
def test_sampling_prefills_no_token_twice(kind, width, monkeypatch):
    backend, seen, original = tiny.backend(kind), Counter(), runner.context_of

    def counting(policy, segments, context):
        for each in segments:
            before = tuple(token for part in each.ancestors for token in part.ids)
            seen.update(before + each.ids[: n + 1] for n in range(len(each.ids)))
        return original(policy, segments, context)

    monkeypatch.setattr(runner, "context_of", counting)
    narrow(backend, decode_width=width)
    groups = play(backend.sampler)
    given = sum(each.loss_mask.count(False) for group in groups for each in group.completions)
    prompts = len(SHARED) + sum(len(prompt) - 1 - len(SHARED) for prompt in PROMPTS)
    assert (seen.total(), max(seen.values())) == (prompts + given, 1)


def test_the_others_go_on_while_a_slow_tool_runs(monkeypatch):
    monkeypatch.setattr(driver, "GRACE_SECONDS", 0.0)
    others_have_played, turns = threading.Event(), Counter()

    def with_one_slow(number, index, turn):
        turns[number, index] = turn
        if (number, index, turn) == (0, 0, 1):
            return Call(others_have_played.wait, 30, Worker("slow"))
        if len(turns) == 15 and max(turns.values()) > 2:
            assert turns[0, 0] == 1 or others_have_played.is_set()
            others_have_played.set()
        return Call(lambda: None, None, None)

    sampler = tiny.backend().sampler
    late, prompt = play(sampler, with_one_slow), play(sampler)
    assert turns[0, 0] > 1
    assert [[each.ids for each in g.completions] for g in late] == [
        [each.ids for each in g.completions] for g in prompt
    ]


def call(input, output):
    return ModelCall(ModelInput(input), ModelOutput(output, (-1.0,) * len(output), "stop"))


PROMPT = (5, 6, 7, 8)
BRANCHING = [
    call(PROMPT, (10, 11, 12)),
    call((*PROMPT, 10, 11, 12, 20, 21), (13, 14)),  # It extends the first.
    call((30, 31, 32), (15, 16, 17)),  # A sub-agent, with a prompt of its own.
    call((*PROMPT, 10, 11, 12, 22), (18,)),  # It goes back, and takes another way.
    call((30, 31, 32, 15, 16, 17, 23), (19, 9)),
    call((5, 6, 40), (41, 42)),  # The history has been rewritten.
]


def test_calls_merge_where_one_extends_another():
    completion = Trajectory(BRANCHING).completion(ModelInput(PROMPT), 0)
    assert [(branch.prompt.ids, branch.length) for branch in completion.branches] == [
        (PROMPT, 7),
        ((30, 31, 32), 6),
        (PROMPT, 5),
        ((5, 6, 40), 2),
    ]
    assert "".join("x" if trains else "." for trains in completion.loss_mask) == (
        "xxx..xxxxx.xx....xxx"
    )
    assert Trajectory(BRANCHING[:2]).completion(ModelInput(PROMPT), 0).branches == ()


def test_calls_and_prompts_with_other_media_stay_apart():
    cat, dog = (
        ModelInput((5, 9, 9, 6), (Media(1, 2, Image(digest, 1, 1, "")),))
        for digest in ("cat", "dog")
    )
    output = ModelOutput((7,), (-1.0,), "stop")
    calls = [ModelCall(cat, output), ModelCall(dog.extended([7, 8]), output)]
    assert len(Trajectory(calls).completion(cat, 0).branches) == 2
    (root,) = plan_passes([TokenGroup(prompt, ((7,),)) for prompt in (cat, dog)], 64)
    assert [segment.ids for segment in root.segments] == [(5,), (9, 9), (9, 9)]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_branching_trajectory_has_the_gradient_of_its_calls_one_by_one(kind):
    backend, options = tiny.backend(kind), Config(loss_normalization="token")
    weighted = [(BRANCHING, 0.7), (BRANCHING[2:4], -1.3)]
    completions = tuple(
        Trajectory(calls).completion(ModelInput(PROMPT), 0) for calls, _ in weighted
    )
    groups = [Group(Problem(""), PROMPT, completions)]
    backend.learner.forward_backward(tiny.samples_of(groups, [[0.7, -1.3]], options))
    merged = tiny.gradients(backend).clone()

    model = backend.model.policy.model
    model.zero_grad()
    terms = [
        advantage * tiny.own_logprobs(model, input.ids, output.ids)
        for calls, advantage in weighted
        for input, output in calls
    ]
    (-torch.cat(terms).mean()).backward()
    assert merged.abs().max() > 1e-3
    torch.testing.assert_close(merged, tiny.gradients(backend), atol=1e-5, rtol=0)

    ((scored, _),) = completion_logprobs(backend.model.logprobs, groups)
    logprobs_by_group = [terms[number] / 0.7 for number in (0, 1, 2, 4, 3, 5)]
    sampled = torch.tensor(scored)[torch.tensor(completions[0].loss_mask)]
    torch.testing.assert_close(sampled, torch.cat(logprobs_by_group).detach(), atol=1e-4, rtol=0)


def test_the_learner_sees_long_episodes_as_one_tree():
    start = tuple(range(100)) * 2
    group = TokenGroup(ModelInput((1,)), tuple((*start, n, n) for n in range(4)))
    ((segment,),) = (each.segments for each in plan_passes([group], 512))
    assert len(segment.ids) == len(start) + 4 * 2


def test_each_source_shares_its_own_prefix():
    prompts = {(1, 2, 3, 4, 9): 0, (7, 7, 5, 9): 1, (1, 2, 3, 5, 9): 0, (7, 7, 6, 9): 1}
    groups = [TokenGroup(ModelInput(ids), ((8,),), source=n) for ids, n in prompts.items()]
    computed = [[segment.ids for segment in root.segments] for root in plan_passes(groups, 64)]
    assert computed == [[(1, 2, 3), (4,), (5,)], [(7, 7), (5,), (6,)]]
