import copy
import random
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from groupwise import Config, UsageError
from groupwise.backends.common.planner import SamplingPlan
from groupwise.backends.common.scheduler import Scheduler
from groupwise.backends.pytorch.generate import sampling_copy
from groupwise.backends.pytorch.generate.decoder import Decoder
from groupwise.backends.pytorch.kernels import paged_attention
from groupwise.backends.pytorch.kernels.sampling import Methods, choose_tokens, settings_of
from groupwise.backends.sampler import Request
from groupwise.types import ModelInput, SamplingParams, StopRule, no_progress
from tests.helpers import tiny
from tests.helpers.watching import count_tokens, run_out_of_memory

WIDE = SamplingPlan(width=64, pages=200, longest=200, prefill_tokens=512)


@pytest.fixture(scope="module", params=[True, False], ids=["kernels", "operators"])
def backend(request):
    return tiny.backend("gemma3_text", cpu_kernels=request.param)


@pytest.fixture(scope="module")
def on_operators():
    return tiny.backend("gemma3_text", cpu_kernels=False)


def groups_for(prompts, count=3, max_tokens=14):
    params = SamplingParams(max_tokens, stop=tiny.stop_below(12))
    return [
        (ModelInput(ids), replace(params, max_tokens=max_tokens - n % 3, seed=(n,), index=index))
        for n, ids in enumerate(prompts)
        for index in range(count)
    ]


def write(backend, asked, plan, **settings):
    """Under a fixed plan, with a runner that has other `settings`."""
    runner, requests = copy.copy(backend.sampler.scheduler.runner), [Request(*a) for a in asked]
    vars(runner).update(settings)
    with torch.no_grad():
        runner.release()
        Scheduler(runner).generate(requests, plan)
    return [request.result() for request in requests]


def assert_same(actual, expected):
    assert [(d.ids, d.finish_reason) for d in actual] == [
        (d.ids, d.finish_reason) for d in expected
    ]
    for got, wanted in zip(actual, expected, strict=True):
        assert got.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def some_prompts(lengths=(9, 14, 6, 5, 20, 11), shared=4):
    return [group.prompt.ids for group in tiny.random_groups(random.Random(0), lengths, shared)]


def repeating(step):
    """A recorder that has only to get the padding right."""
    step()
    return step


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    shared=st.integers(0, 20),
    width=st.integers(1, 10),
    pages=st.integers(4, 30),
    burst=st.sampled_from([1, 4]),
    merged=st.booleans(),
    recorder=st.sampled_from([None, lambda: repeating]),
    repeated=st.sampled_from([0, 512]),
)
@pytest.mark.slow
def test_the_plan_never_changes_a_sample(
    backend, lengths, shared, width, pages, burst, merged, recorder, repeated
):
    asked, plan = (
        groups_for(some_prompts(lengths, shared)),
        SamplingPlan(width, pages, 60, 8, merged),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paged_attention, "REPEATED_PREFIX_TOKENS", repeated)
        narrow = write(backend, asked, plan, burst=burst, recorder=recorder)
    assert_same(narrow, write(backend, asked, WIDE))


def test_the_fast_path_samples_what_generate_does(backend):
    plain = tiny.backend("gemma3_text", fast_path=False).sampler
    asked = groups_for(some_prompts((9, 9, 6, 14)))
    assert_same(write(backend, asked, WIDE), plain.wait([plain.submit(*each) for each in asked]))


def begin(sampler, prompts, steps=3):
    """Requests that never stop, with a few tokens each."""
    requests = [sampler.submit(ModelInput(ids), SamplingParams(40)) for ids in prompts]
    with sampler.running() as step:
        for _ in range(steps):
            step(no_progress)
    return requests


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("options", [{}, {"cpu_kernels": False}, {"backend": "mlx"}])
@pytest.mark.slow
def test_a_late_request_with_its_own_settings_gets_what_it_gets_alone(kind, options):
    tiny.model(kind).save_pretrained("model")
    (tokenizer := tiny.tokenizer()).save_pretrained("model")
    sampler = tiny.frozen(Config(model="model", dtype="float32", **options)).sampler
    prompts, input = some_prompts(), ModelInput(some_prompts((30,))[0])
    hot = SamplingParams(30, temperature=1.7, seed=(7,))
    unstopped = sampler.submit(input, hot).result()
    ending = tokenizer.decode(unstopped.ids[8:11])
    late = [
        replace(hot, stop=StopRule(strings=(ending,), decode=tokenizer.decode)),
        SamplingParams(9, temperature=0),
        SamplingParams(9, temperature=2.5, top_k=3),
        SamplingParams(9, temperature=3.0, top_k=9, top_p=0.7),
    ]
    alone = [sampler.submit(input, params).result() for params in late]
    assert (alone[0].ids, alone[0].finish_reason) == (unstopped.ids[:11], "stop")
    undisturbed = sampler.wait(begin(sampler, prompts))
    sampler.release()

    others = [sampler.submit(ModelInput(ids), SamplingParams(40)) for ids in prompts]
    with sampler.running() as step:
        for _ in range(3):
            step(no_progress)
        joined = [sampler.submit(input, params) for params in late]
        step(no_progress)
        assert [len(request.ids) for request in others + joined] == [4] * 6 + [1] * 4
    assert_same(sampler.wait(joined + others), alone + undisturbed)


def test_cancelling_frees_a_requests_pages(backend):
    sampler = backend.sampler
    sampler.release()
    gone, kept = begin(sampler, [(5,) * 17, (6,) * 17])
    blocks = sampler.scheduler.blocks
    assert blocks.capacity - blocks.available == 2 * (1 + 3)  # For 16 tokens, and for 40.
    assert gone.cancel()
    with sampler.running() as step:
        step(no_progress)
    assert blocks.capacity - blocks.available == 1 + 3
    assert (len(gone.ids), len(kept.result().ids)) == (3, 40)
    assert blocks.available == blocks.capacity


def test_tokens_are_streamed_and_a_failing_listener_fails_only_its_request(backend):
    sampler, heard, asked = backend.sampler, [], (ModelInput((5, 6)), SamplingParams(5))
    streamed = sampler.submit(*asked, lambda *token: heard.append((*token, streamed.done())))
    broken = sampler.submit(*asked, lambda *_: 1 / 0)
    output = streamed.result()
    assert heard == list(zip(output.ids, output.logprobs, [False] * 5, strict=True))
    with pytest.raises(ZeroDivisionError):
        broken.result()


def test_threads_share_one_sampler(backend):
    asked, outputs = groups_for(some_prompts(), count=2), {}

    def ask(number):
        outputs[number] = backend.sampler.submit(*asked[number]).result()

    threads = [threading.Thread(target=ask, args=(n,)) for n in range(len(asked))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert_same([outputs[n] for n in range(len(asked))], write(backend, asked, WIDE))


def test_the_cache_outlasts_a_call_but_not_a_change_of_weights():
    backend, prompt = tiny.backend(), tuple(range(10, 61))
    counts = count_tokens(backend, "mlp")
    for _ in range(2):
        tiny.sample(backend, [prompt], count=1, max_tokens=1)
    assert counts[0] == 50 + 2
    for weight in backend.model.policy.trainable.values():
        weight.data *= 3
    ((output,),) = tiny.sample(backend, [prompt], count=1, max_tokens=4, stop_below=0)
    expected = tiny.own_logprobs(backend.model.policy.model, prompt, output.ids)
    assert output.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_idle_cache_stays_only_if_it_is_small():
    backend, held = tiny.backend(), []
    cost = backend.planner.memory_model
    for per_token in (cost.cache_per_token, backend.planner.limit // 1000):
        backend.planner.memory_model = replace(cost, cache_per_token=per_token)
        tiny.sample(backend, [tuple(range(10, 61))])
        held.append(backend.sampler.scheduler.blocks.capacity > 0)
    assert held == [True, False]


def test_requests_go_on_from_their_tokens_after_memory_runs_out(caplog):
    backend, asked, heard = tiny.backend(), groups_for(some_prompts()), []
    expected = write(backend, asked, WIDE)
    run_out_of_memory(backend.model.policy.blocks[0].mlp, on_call=5)
    requests = [backend.sampler.submit(*each, lambda *token: heard.append(token)) for each in asked]
    assert_same(backend.sampler.wait(requests), expected)
    assert len(heard) == sum(len(output.ids) for output in expected)
    assert "Memory ran out" in caplog.text


@pytest.mark.parametrize("backend_name", ["pytorch", "mlx"])
def test_one_row_goes_on_after_memory_runs_out_late(backend_name, monkeypatch):
    tiny.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    loaded = tiny.frozen(Config(model="model", backend=backend_name))
    job = {"prompts": [(5,) * 16, (6,) * 16], "count": 1, "max_tokens": 64, "stop_below": 0}
    expected, planner = tiny.sample(loaded, **job), loaded.model.planner
    runner = loaded.sampler.scheduler.runner

    def decode(rows, steps, real=runner.decode):
        if len(rows) == 2 and len(rows[0].request.ids) == 53:
            planner._limits = replace(planner._limits, decode_width=1)
            raise MemoryError
        real(rows, steps)

    monkeypatch.setattr(runner, "decode", decode)
    monkeypatch.setattr(planner, "ran_out", lambda error: isinstance(error, MemoryError))
    monkeypatch.setattr(planner, "lower_limit", lambda plan: None)
    for group, wanted in zip(tiny.sample(loaded, **job), expected, strict=True):
        assert_same(group, wanted)
    assert planner._limits.decode_width == 1


def test_an_interrupted_wait_cancels_its_requests_and_no_others(backend):
    def interrupt(tokens, fraction):
        raise KeyboardInterrupt

    asked = groups_for(some_prompts())
    first, *others = (backend.sampler.submit(*each) for each in asked)
    with pytest.raises(KeyboardInterrupt):
        backend.sampler.wait([first], interrupt)
    assert first.cancelled()
    assert_same(backend.sampler.wait(others), write(backend, asked, WIDE)[1:])


def test_greedy_equals_transformers(backend):
    prompt = some_prompts()[0]
    ((completion,),) = tiny.sample(backend, [prompt], count=1, temperature=0, stop_below=0)
    expected = backend.model.policy.model.generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=None
    )
    assert list(completion.ids) == expected[0, len(prompt) :].tolist()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_recorded_step_replays_exactly(on_operators):
    """What a CUDA graph needs, on the CPU: the operators of one step, on the same tensors, are
    right for every later step of that extent, and none reads a value back."""
    recordings = []

    class Tape(torch.utils._python_dispatch.TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.calls = []

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name = operator.__name__
            assert not name.startswith(("_local_scalar", "nonzero", "lift_fresh")), name
            result = operator(*args, **kwargs or {})
            self.calls.append((operator, args, kwargs or {}, result))
            return result

        def replay(self):
            for operator, args, kwargs, old in self.calls:
                if operator.is_view or operator.__name__.startswith("_unsafe_view"):
                    continue
                new = operator(*args, **kwargs)
                pairs = zip(old, new, strict=True) if isinstance(old, tuple) else [(old, new)]
                for kept, fresh in pairs:
                    if isinstance(kept, torch.Tensor) and kept is not fresh:
                        kept.copy_(fresh)

    def record(step):
        with Tape() as tape:
            step()
        recordings.append(tape)
        return tape.replay

    asked, plan = groups_for(some_prompts()), SamplingPlan(12, 30, 40, 16)
    replayed = write(on_operators, asked, plan, burst=4, recorder=lambda: record)
    assert_same(replayed, write(on_operators, asked, WIDE))
    assert len(recordings) <= 3  # For 12 rows, with few prompts and with more, and for the last 8.


def test_idle_rows_and_those_that_run_on_stay_in_bounds(backend):
    lengths = zip(some_prompts((5, 6, 7)), (128, 140, 3), strict=True)
    asked = [(ModelInput(ids), SamplingParams(length)) for ids, length in lengths]
    padded = write(
        backend, asked, SamplingPlan(2, 19, 150, 16), burst=6, recorder=lambda: repeating
    )
    assert_same(padded, write(backend, asked, WIDE))


def test_a_burst_visits_the_host_once(backend, monkeypatch):
    visits, decode = [], Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda *args: (visits.append(1), decode(*args)))
    outputs = write(backend, groups_for(some_prompts()), WIDE, burst=8)
    assert max(len(output.ids) for output in outputs) == 14
    assert len(visits) == 2


def test_without_the_private_operator_sampling_falls_back_and_says_so(
    on_operators, monkeypatch, caplog
):
    backend = on_operators

    def missing(*_):
        raise AttributeError("no such operator")

    expected = write(backend, groups_for(some_prompts()), WIDE)
    monkeypatch.setattr(sampling_copy, "_pack", missing)
    monkeypatch.setattr(sampling_copy, "_can_pack", sampling_copy._can_pack.__wrapped__)
    assert_same(write(backend, groups_for(some_prompts()), replace(WIDE, merged=True)), expected)
    assert "cannot prepack" in caplog.text


@pytest.mark.parametrize(
    ("cuts", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.9}, [0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(cuts, expected):
    places, draws = [299, 0, 130, 129], 20_000  # In different blocks, the last one partly filled.
    logits = torch.full((300,), -torch.inf)
    logits[places] = torch.tensor([0.5, 0.3, 0.15, 0.05]).log() * 2
    uniforms = torch.rand(draws, 2, generator=torch.Generator().manual_seed(0))
    uniforms[:2] = torch.tensor([[0.0], [1 - 2**-24]])
    rows = [SamplingParams(1, 2.0, **cuts)] * draws
    how = torch.from_numpy(settings_of(rows)), Methods.of(rows)
    tokens, logprobs = choose_tokens(logits.expand(draws, -1), uniforms, *how)
    counts = tokens.bincount(minlength=300)[places]
    assert counts.sum() == draws
    assert (counts / draws).tolist() == pytest.approx(expected, abs=0.012)
    torch.testing.assert_close(logprobs, logits[tokens] / 2)


def test_a_model_that_gives_nan_is_reported():
    broken = tiny.backend()
    next(iter(broken.model.policy.trainable.values())).data.fill_(torch.nan)
    with pytest.raises(UsageError, match="not a number"):
        tiny.sample(broken, [(5, 6)])


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_stop_string_may_span_tokens(fast_path):
    model = tiny.scripted_model(tiny.ids_of(".12 END 3456"))
    trainer = tiny.trainer(model, prompt_format="raw", stop="END", fast_path=fast_path)
    for completion in trainer.generate(["x"])[0].completions:
        assert (completion.text, completion.finish_reason) == ("12 END", "stop")


def test_a_plain_prompts_reply_ends_at_the_next_turn():
    model = tiny.scripted_model(tiny.ids_of("." * len("User: x\nAssistant:") + " 4\nUser: more"))
    trainer = tiny.trainer(model, prompt_format="plain", max_completion_length=20)
    completion = trainer.generate(["x"])[0].completions[0]
    assert (completion.text, completion.finish_reason) == (" 4", "stop")


def test_a_completion_ends_at_the_models_context():
    model = tiny.scripted_model([50] * 64)
    model.config.n_positions = 8
    trainer = tiny.trainer(model, prompt_format="raw", max_completion_length=9)
    assert len(trainer.generate(["xyz"])[0].completions[0].ids) == 8 - 4


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_request_that_cannot_fit_in_memory_fails_alone(fast_path):
    sampler = tiny.frozen(tiny.config(fast_path=fast_path)).sampler
    prompt, params = ModelInput((5, 6, 7)), SamplingParams(6)
    expected = sampler.submit(prompt, params).result()
    huge = sampler.submit(prompt, replace(params, max_tokens=10**12))
    assert sampler.submit(prompt, params).result().ids == expected.ids
    with pytest.raises(UsageError, match="but the limit is"):
        huge.result(0)
    with pytest.raises(UsageError, match="but the limit is"):
        sampler.submit(prompt, huge.params).result()
