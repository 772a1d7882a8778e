"""A response format's mask in the sampler and the learner, against plain passes masked by hand."""

import json
import pickle
from dataclasses import replace

import jsonschema
import pytest
import torch

from groupwise.algorithm.branches import completion_logprobs
from groupwise.backends.common.block_manager import pages_for
from groupwise.backends.pytorch.generate.decoder import Decoder
from groupwise.backends.pytorch.learn import head_outputs
from groupwise.backends.pytorch.model.head import Head
from groupwise.rollout.constraints import Constraints
from groupwise.rollout.rendering import Renderer
from groupwise.rollout.trajectory import ModelCall, Trajectory
from groupwise.training.state import Experience, TrainState, from_files, to_files
from groupwise.types import FORCED, Group, ModelInput, Problem, SamplingParams, StopRule
from tests.helpers import tiny

LABELS = ["yes", "yes, but later", "no way", "café"]
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["glad", "gloomy", None]},
        "note": {"type": "string", "maxLength": 4},
        "scores": {"type": "array", "items": {"$ref": "#/$defs/score"}, "maxItems": 2},
    },
    "required": ["mood", "note"],
    "$defs": {"score": {"type": "integer", "minimum": -3, "maximum": 40}},
}
PROMPTS = [(1, 70, 71, 72), (1, 70, 80, 81, 82, 83)]
STOP = StopRule(frozenset({tiny.EOS}))


class Setup:
    def __init__(self, kind="llama", changes=None, **options):
        source = tiny.model(kind, vocab_size=tiny.BYTE_VOCABULARY, **changes or {})
        options |= {"tokenizer": tiny.byte_tokenizer()}
        self.config = tiny.config(source, **options)
        self.backend, self.renderer = tiny.backend(source, **options), Renderer(self.config)
        self.constraints = Constraints(self.renderer, STOP.ids)

    def sample(self, formats, prompts=PROMPTS, **changes):
        """For each prompt, a group with a completion under each format, or under none."""
        params = replace(SamplingParams(80, self.config.temperature, stop=STOP), **changes)
        groups, sampler = [], self.backend.sampler
        constraints = [one and self.constraints.compile(one) for one in formats]
        requests = [
            [
                sampler.submit(
                    ModelInput(prompt),
                    replace(params, seed=(number,), index=index, constraint=constraint)
                    if constraint
                    else replace(params, seed=(number,), index=index, max_tokens=12),
                )
                for index, constraint in enumerate(constraints)
            ]
            for number, prompt in enumerate(prompts)
        ]
        sampler.wait([request for group in requests for request in group])
        for prompt, group in zip(prompts, requests, strict=True):
            calls = (Trajectory([ModelCall(r.input, r.result())]) for r in group)
            completions = tuple(call.completion(ModelInput(prompt), 0) for call in calls)
            groups.append(Group(Problem("a"), prompt, completions))
        return groups

    def masked_by_hand(self, prompt, completion):
        """Log-probabilities and entropies [tokens], from the stock forward pass."""
        model, ids = self.backend.model.policy.model, list(completion.ids)
        logits = model(input_ids=torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
        logprobs, entropies = [], []
        for row, token, mask in zip(logits, ids, completion.masks or [None] * 99, strict=False):
            allowed = list(range(len(row)))
            if mask is not None:
                allowed = [t for t in allowed if int.from_bytes(mask, "little") >> t & 1] or [token]
            among = (row[allowed] / self.config.temperature).log_softmax(0)
            logprobs.append(among[allowed.index(token)])
            entropies.append(-(among.exp() * among).sum())
        return torch.stack(logprobs), torch.stack(entropies)


@pytest.fixture(scope="module")
def llama():
    return Setup(temperature=0.8)


def completions_of(groups):
    return [completion for group in groups for completion in group.completions]


@pytest.mark.parametrize("count", [50, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_finished_reply_validates(llama, count):
    replies = completions_of(llama.sample([SCHEMA] * (count // 2)))
    texts = [llama.renderer.reply(reply.ids) for reply in replies if not reply.truncated]
    assert len(texts) == count
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA | {"additionalProperties": False})
    assert len(set(texts)) > 0.9 * count
    labels = completions_of(llama.sample([LABELS] * 40, temperature=5.0))
    assert {llama.renderer.reply(reply.ids) for reply in labels} == set(LABELS)


def test_the_masks_of_labels_hold_just_the_tokens_that_go_on_with_a_label(llama):
    ids = llama.renderer.ids
    replies = completions_of(llama.sample([["ax", "ay", "z"]] * 6, temperature=5.0))
    reply = next(reply for reply in replies if len(reply.ids) == 3)
    bits = [int.from_bytes(mask, "little") for mask in reply.masks]
    assert bits == [sum(1 << t for t in ids("az")), sum(1 << t for t in ids("xy")), 0]
    assert reply.loss_mask == (True, True, False)
    assert reply.logprobs[-1] == 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"beta": 0.3}),
        ("gemma2", {"entropy_bonus": 0.2, "tuning": "full"}),
        ("llama", {"entropy_bonus": 0.2, "beta": 0.3, "fast_path": False}),
        pytest.param("gemma2", {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", {}, marks=pytest.mark.slow),
    ],
)
def test_the_ratio_is_one_and_the_gradient_is_a_hand_masked_pass(kind, options, monkeypatch):
    monkeypatch.setattr(head_outputs, "NARROW", 30)  # So that a string's mask counts as wide.
    head_outputs._kind.cache_clear()
    setup = Setup(kind, temperature=0.7, **options)
    backend, config = setup.backend, setup.config
    planned = backend.model.planner.learning
    # Slices of the vocabulary that start within a byte, and of which some allow no token.
    backend.model.planner.learning = lambda *a: replace(planned(*a), head_chunk=1500)
    # Replies that share their first tokens, under different masks.
    groups = setup.sample([SCHEMA, SCHEMA, LABELS, LABELS, [*LABELS, "yeti"], None, ["only"]])
    advantages = [[1.0, -0.5, 2.0, -1.0, 0.7, 0.3, 1.0]] * 2
    samples = tiny.samples_of(groups, advantages, config, 80)
    backend.learner.forward_backward(samples)
    ours, policy = tiny.gradients(backend).clone(), backend.model.policy
    rescored = completion_logprobs(backend.model.logprobs, groups)

    backend.learner.optimizer.zero()
    tokens = sum(len(c.ids) - c.masks.count(FORCED) for c in completions_of(groups))
    for group, gains, again in zip(groups, advantages, rescored, strict=True):
        for completion, gain, values in zip(group.completions, gains, again, strict=True):
            with torch.no_grad():
                reference = torch.zeros(())
                if config.beta:
                    with policy.model.disable_adapter():
                        reference = setup.masked_by_hand(group.prompt_ids, completion)[0]
            with torch.enable_grad():
                logprobs, entropies = setup.masked_by_hand(group.prompt_ids, completion)
                ratio, gap = (logprobs - logprobs.detach()).exp(), reference - logprobs
                kl = ratio * (gap.exp() - gap - 1) if config.beta else 0
                loss = -gain * ratio + config.beta * kl - config.entropy_bonus * entropies
                (loss.sum() / tokens).backward()
            assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
            assert completion.logprobs == pytest.approx(values, abs=1e-4)
    head_outputs._kind.cache_clear()
    expected = tiny.gradients(backend)
    assert (ours - expected).norm() < 1e-4 * expected.norm()


def test_forced_tokens_take_no_decoding_step_and_no_head(llama, monkeypatch):
    decoded, scored = [], []
    decode, logprobs = Decoder.decode, Head.logprobs

    def counting_decode(self, rows, steps):
        decoded.append(len(rows) * steps)
        decode(self, rows, steps)

    def counting_logprobs(self, hidden, *rest):
        scored.append((len(hidden), len(self.weight)))
        return logprobs(self, hidden, *rest)

    monkeypatch.setattr(Decoder, "decode", counting_decode)
    monkeypatch.setattr(Head, "logprobs", counting_logprobs)
    flag = {"type": "boolean"}
    schema = {"properties": {"first": flag, "second": flag}, "required": ["first", "second"]}
    groups = llama.sample([schema | {"type": "object"}], PROMPTS[:1])
    (reply,) = groups[0].completions
    assert len(reply.ids) > 25
    assert decoded == [1, 1]  # A step for each "t" or "f".
    llama.backend.learner.forward_backward(tiny.samples_of(groups, [[1.0]], llama.config))
    assert scored == [(2, 2)]  # And only those two tokens' rows of the head.


@pytest.mark.parametrize("kind", ["llama", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_bursts_give_what_single_steps_do_and_free_rows_keep_theirs(kind, llama, monkeypatch):
    setup = llama if kind == "llama" else Setup(kind)
    formats = [SCHEMA, None, LABELS, {"type": "string", "maxLength": 20}, SCHEMA]
    single = completions_of(setup.sample(formats, top_k=50, top_p=0.95))
    alone = completions_of(setup.sample([None, None], top_k=50, top_p=0.95))
    assert single[1].ids == alone[1].ids
    steps, decode = [], Decoder.decode

    def counting_decode(self, rows, count):
        if not all(row.request.mask for row in rows):
            steps.append(count)
        decode(self, rows, count)

    runner = setup.backend.sampler.scheduler.runner
    monkeypatch.setattr(Decoder, "decode", counting_decode)
    monkeypatch.setattr(runner, "burst", 8)
    monkeypatch.setattr(runner, "recorder", lambda: lambda step: step() or step)
    bursts = completions_of(setup.sample(formats, top_k=50, top_p=0.95))
    for ours, expected in zip(bursts, single, strict=True):
        assert (ours.ids, ours.masks) == (expected.ids, expected.masks)
        assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert kind != "llama" or steps == [8, 8]


def test_rows_that_enter_again_fit_in_the_smallest_cache(llama, monkeypatch):
    planner, sampler = llama.backend.model.planner, llama.backend.sampler
    formats, planned = [SCHEMA, LABELS, SCHEMA], planner.sampling
    expected = completions_of(llama.sample(formats))

    def smallest(*arguments):
        plan = planned(*arguments)
        return replace(plan, width=2, pages=pages_for(plan.longest) + 1, prompt_pages=0)

    sampler.release()
    monkeypatch.setattr(planner, "sampling", smallest)
    assert [c.ids for c in completions_of(llama.sample(formats))] == [c.ids for c in expected]


def test_a_later_turn_reads_the_forced_end_of_an_earlier_one(llama):
    sampler, calls, input = llama.backend.sampler, [], ModelInput(PROMPTS[0])
    for response_format in (LABELS, None, SCHEMA):
        constraint = response_format and llama.constraints.compile(response_format)
        offset = len(input) - len(PROMPTS[0])
        params = SamplingParams(
            60, 0.8, stop=STOP, offset=offset, may_continue=True, constraint=constraint
        )
        calls.append(ModelCall(input, sampler.submit(input, params).result()))
        input = input.extended([*calls[-1].output.ids, 90, 91])
    sampler.release()
    completion = Trajectory(calls).completion(ModelInput(PROMPTS[0]), 0)
    with torch.no_grad():
        expected = llama.masked_by_hand(PROMPTS[0], completion)[0]
    expected = expected * torch.tensor(completion.loss_mask)
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_reply_that_runs_out_of_room_among_forced_tokens_is_cut_off(llama):
    for reply in completions_of(llama.sample([SCHEMA], max_tokens=3)):
        assert (llama.renderer.reply(reply.ids), reply.finish_reason) == ('{"mo', "length")


def test_a_stored_batch_keeps_its_masks_and_holds_each_once(llama):
    groups = [replace(group, problem=Problem("")) for group in llama.sample([SCHEMA, None] * 4)]
    state = TrainState(1, experience=Experience(groups, [[0.0] * 8] * 2, [], {}))
    files = json.loads(json.dumps(to_files(state)))
    assert from_files(files).experience.groups == groups
    masks = [mask for reply in completions_of(groups) for mask in reply.masks]
    assert len(files["batch"]["masks"]) == len(set(masks)) < len(masks) / 4
    sent = pickle.loads(pickle.dumps(masks))
    assert len(set(map(id, sent))) == len(set(masks))
