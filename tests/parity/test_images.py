"""Prompts with images, against transformers' own processor and forward pass."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForImageTextToText

from groupwise import Config
from groupwise.backends import load_backend
from groupwise.backends.common.block_manager import PAGE
from groupwise.backends.common.packing import common_length
from groupwise.backends.pytorch.model.vision import Vision
from groupwise.errors import UsageError
from groupwise.rollout.rendering import Renderer
from groupwise.system.images import pixels
from groupwise.types import Image, Problem, SampleGroup, SamplingParams, TokenGroup
from tests.helpers import tiny, vision

CAT, DOG, TALL = vision.image(1), vision.image(2), vision.image(3, (16, 40))
TURNS = [
    ("Only text",),
    (CAT, "What is it?"),
    (DOG, "What is it?"),
    (CAT, "And its colour?"),
    ("Is ", TALL, " like ", CAT, DOG, "?"),
]
"""None, one and several images. Some rows differ only in the image, and some only after it."""
TEMPERATURE = 1.3


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")

    def folder(kind, dtype=torch.float32):
        path = root / f"{kind}-{dtype}"
        return str(path) if path.exists() else vision.publish(path, kind, dtype)

    return folder


def problem(turn):
    text = "".join(part if isinstance(part, str) else part.tag for part in turn)
    return Problem(text, images=tuple(part for part in turn if isinstance(part, Image)))


def stock_inputs(processor, turn):
    return vision.stock_inputs(processor, [p if isinstance(p, str) else pixels(p) for p in turn])


def load(folder, **options):
    config = Config(model=folder, temperature=TEMPERATURE, **options)
    backend = load_backend(config)
    tiny.disturb(backend.model.policy.model)
    return backend, [prompt.input for prompt in Renderer(config).encode(list(map(problem, TURNS)))]


def sample(backend, prompts, count=2, **changes):
    params = SamplingParams(7, TEMPERATURE, stop=tiny.stop_below(30), **changes)
    requests = [
        backend.sampler.submit(prompt, replace(params, seed=(number,), index=index))
        for number, prompt in enumerate(prompts)
        for index in range(count)
    ]
    outputs = backend.sampler.wait(requests)
    return [outputs[start : start + count] for start in range(0, len(outputs), count)]


def to_learn(prompts, outputs):
    return [
        SampleGroup(prompt, tuple(tiny.sample_of(o.ids, 1 - 2 * n) for n, o in enumerate(group)))
        for prompt, group in zip(prompts, outputs, strict=True)
    ]


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        *((kind, torch.float32, {}) for kind in vision.FAMILIES),
        ("idefics3", torch.bfloat16, {"dtype": "float32", "beta": 0.1, "lora_layers": 1}),
        ("qwen3_vl", torch.bfloat16, {"dtype": "float32", "beta": 0.1, "lora_layers": 1}),
        ("qwen2_5_vl", torch.float32, {"cpu_kernels": False, "gradient_checkpointing": True}),
        ("gemma3", torch.float32, {"cpu_kernels": False, "micro_batch_tokens": 16}),
    ],
)
def test_sampler_learner_and_gradient_equal_the_stock_pass(kind, dtype, options, folders):
    backend, prompts = load(folder := folders(kind, dtype), **options)
    assert backend.model.fast
    outputs = sample(backend, prompts)
    groups = to_learn(prompts, outputs)
    learned = backend.learner.forward_backward(groups).logprobs
    gradient, policy = tiny.gradients(backend).clone(), backend.model.policy
    policy.model.zero_grad(set_to_none=False)

    processor = vision.processor(folder)
    for turn, group, sampled, by_learner in zip(TURNS, groups, outputs, learned, strict=True):
        inputs = stock_inputs(processor, turn)
        assert tuple(inputs["input_ids"][0].tolist()) == group.prompt.ids
        for one, output, values in zip(group.samples, sampled, by_learner, strict=True):
            expected = vision.own_logprobs(policy.model, inputs, one.ids, TEMPERATURE)
            assert output.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert values == pytest.approx(expected.tolist(), abs=1e-4)
            (-one.advantages[0] * one.policy_weights[0] * expected.sum()).backward()
    if not options.get("beta"):
        torch.testing.assert_close(gradient, tiny.gradients(backend), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_step_encodes_each_image_once_and_the_reference_sees_it(kind, folders, monkeypatch):
    encoded, encode = [], Vision.encode
    monkeypatch.setattr(Vision, "encode", lambda *a: encoded.append(a[1]) or encode(*a))
    backend, prompts = load(folder := folders(kind), beta=0.1)
    groups = to_learn(prompts, sample(backend, prompts, 4, to_learn=True))
    tiny.step(backend, groups, 1e-2)
    (referred,) = backend.reference.logprobs([groups[-1].tokens])
    assert sorted(image.digest for image in encoded) == sorted(i.digest for i in (CAT, DOG, TALL))

    base = AutoModelForImageTextToText.from_pretrained(folder)
    inputs = stock_inputs(vision.processor(folder), TURNS[-1])
    expected = vision.own_logprobs(base, inputs, groups[-1].samples[0].ids, TEMPERATURE)
    assert referred[0] == pytest.approx(expected.tolist(), abs=1e-4)


def test_rows_that_differ_only_in_their_image_share_no_slot_from_it_on(folders):
    backend, (_, cat, dog, cat_again, _) = load(folders("idefics3"))
    assert cat.ids == dog.ids
    for prompt in (cat, dog, cat_again):
        backend.sampler.submit(prompt, SamplingParams(5))
    with backend.sampler.running() as step:
        step(lambda *_: None)
        first, other, same = (row.slots.tolist() for row in backend.sampler.scheduler.rows)
    start = cat.media[0].start
    assert set(first) & set(other) == set(first[:start])
    assert not {slot // PAGE for slot in first[start:]} & {slot // PAGE for slot in other[start:]}
    assert common_length(first, same) > cat.media[0].end


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3"])
def test_an_image_whose_start_alone_is_still_cached_is_finished_correctly(kind, folders):
    backend, (*_, prompt) = load(folders(kind))
    (whole,) = sample(backend, [prompt])
    blocks, tall = backend.sampler.scheduler.blocks, prompt.media[0]
    while len(blocks._match(prompt.keys)[1]) >= tall.end:
        blocks._evict()
    assert len(blocks._match(prompt.keys)[1]) > tall.start
    (resumed,) = sample(backend, [prompt])
    assert resumed[0].ids == whole[0].ids
    assert resumed[0].logprobs == pytest.approx(whole[0].logprobs, abs=1e-4)


def test_a_prefix_with_an_image_is_reused_by_the_learner(folders, monkeypatch):
    monkeypatch.setattr("groupwise.backends.common.planner.REUSED_PREFIX_TOKENS", 8)
    backend, (*_, prompt) = load(folders("qwen2_5_vl"))
    groups = to_learn([prompt], sample(backend, [prompt], to_learn=True))
    assert backend.model.scorer.prefix_reuse._held
    backend.learner.forward_backward(groups)
    reused = tiny.gradients(backend).clone()
    backend.learner.forward_backward(groups)
    torch.testing.assert_close(reused, tiny.gradients(backend), atol=1e-5, rtol=1e-4)


def test_a_row_with_an_image_never_draws_the_placeholder(folders):
    backend, (text, cat, *_) = load(folders("idefics3"))
    model = backend.model.policy.causal_lm
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(model.lm_head.weight)), False)
    model.lm_head.bias[vision.PLACEHOLDER] = 10
    without, with_image = sample(backend, [text, cat], 4)
    assert any(vision.PLACEHOLDER in output.ids for output in without)
    assert not any(vision.PLACEHOLDER in output.ids for output in with_image)
    (scored,) = backend.model.logprobs([TokenGroup(cat, (with_image[0].ids,))])
    assert with_image[0].logprobs == pytest.approx(scored[0], abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "side"), [("idefics3", None), ("smolvlm", 20), ("qwen3_vl", None), ("qwen3_vl", 24)]
)
def test_an_images_size_alone_gives_the_tokens_that_its_pixels_do(kind, side, folders):
    renderer = Renderer(Config(model=folders(kind), max_image_size=side))
    processor, rng = vision.processor(folders(kind)), random.Random(0)
    processor.image_processor = renderer.images._format.processor
    for seed in range(40):
        turn = (vision.image(seed, (rng.randint(4, 90), rng.randint(4, 90))), "?")
        (prompt,) = renderer.encode([problem(turn)])
        assert prompt.ids == tuple(stock_inputs(processor, turn)["input_ids"][0].tolist())
        assert len(prompt.ids) <= renderer.image_bytes(problem(turn)) + len("<u:?<a:")
        if side:
            assert prompt.ids.count(vision.PLACEHOLDER) <= {"smolvlm": 4, "qwen3_vl": 12}[kind]


def test_text_cannot_stand_in_for_an_image(folders):
    renderer = Renderer(Config(model=folders("qwen3_vl")))
    (forged,) = renderer.encode([Problem(f"{CAT.tag}?")])
    assert not forged.media
    assert CAT.tag in renderer.decode(forged.ids)
    with pytest.raises(UsageError, match="own image token out of its text"):
        renderer.encode([problem((CAT, "<|image_pad|>"))])
