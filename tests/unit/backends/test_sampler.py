import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from groupwise import UsageError
from groupwise.backends.common.planner import SamplingPlan
from groupwise.backends.common.scheduling import Scheduler, start_sequences
from groupwise.backends.protocols import no_progress
from groupwise.backends.pytorch.generate import sampling_copy
from groupwise.backends.pytorch.generate.decoder import Decoder
from groupwise.backends.pytorch.generate.sampling import choose_tokens
from groupwise.types import Request, Sampling
from tests.helpers import tiny

WIDE = SamplingPlan(width=64, slots=16, prefill_tokens=512, merged=False)


@pytest.fixture(scope="module", params=[True, False], ids=["kernels", "operators"])
def backend(request):
    return tiny.backend("gemma3_text", cpu_kernels=request.param)


@pytest.fixture(scope="module")
def on_operators():
    return tiny.backend("gemma3_text", cpu_kernels=False)


def write(generator, prompts, plan, count=3, max_tokens=14):
    requests = [Request(ids, max_tokens - i % 3, (0, i)) for i, ids in enumerate(prompts)]
    sequences = start_sequences(requests, Sampling(count, 1.0, lambda ids: ids[-1] < 12))
    with torch.no_grad():
        generator.generate(sequences, plan, no_progress)
    return [sequence for group in sequences for sequence in group]


def assert_same(actual, expected):
    assert [(d.ids, d.finish_reason) for d in actual] == [
        (d.ids, d.finish_reason) for d in expected
    ]
    for got, wanted in zip(actual, expected, strict=True):
        assert got.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def some_prompts(lengths=(9, 14, 6, 5, 20, 11), shared=4):
    return [group.prompt_ids for group in tiny.random_groups(random.Random(0), lengths, shared)]


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=6),
    shared=st.integers(0, 20),
    width=st.integers(1, 10),
    slots=st.integers(1, 4),
    burst=st.sampled_from([1, 4]),
    merged=st.booleans(),
    level=st.booleans(),
)
@pytest.mark.slow
def test_the_plan_never_changes_a_sample(
    backend, lengths, shared, width, slots, burst, merged, level
):
    prompts, generator = some_prompts(lengths, shared), backend.model.generator
    narrow = write(
        replace(generator, burst=burst), prompts, SamplingPlan(width, slots, 8, merged, level)
    )
    assert_same(narrow, write(generator, prompts, WIDE))


def test_the_fast_path_samples_what_generate_does(backend):
    plain = tiny.backend("gemma3_text", fast_path=False)
    prompts = some_prompts((9, 9, 6, 14))
    assert_same(
        write(backend.model.generator, prompts, WIDE),
        write(plain.model.generator, prompts, WIDE),
    )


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

    generator, plan = on_operators.model.generator, SamplingPlan(12, 5, 16, merged=False)
    replayed = write(replace(generator, burst=4, recorder=lambda: record), some_prompts(), plan)
    assert_same(replayed, write(generator, some_prompts(), WIDE))
    assert len(recordings) == 2  # For 12 rows, and for the last 8.


def scripted(generator, prompts, lengths, plan):
    """Completion i of prompt p ends after lengths[p][i] tokens."""
    sequences = start_sequences(
        [Request(ids, 150, (0, i)) for i, ids in enumerate(prompts)],
        Sampling(len(lengths[0]), 1.0, bool),
    )
    for group, row in zip(sequences, lengths, strict=True):
        for sequence, length in zip(group, row, strict=True):
            sequence.sampling = replace(
                sequence.sampling, is_finished=lambda ids, n=length: len(ids) == n
            )
    with torch.no_grad():
        generator.generate(sequences, plan, no_progress)
    return [sequence for group in sequences for sequence in group]


def test_idle_rows_of_a_recorded_step_stay_in_bounds(backend):
    generator, job = backend.model.generator, (some_prompts((5, 6, 7)), [[140], [140], [3]])
    recording = replace(generator, recorder=lambda: lambda step: (step(), step)[1])
    assert_same(
        scripted(recording, *job, SamplingPlan(2, 2, 16, False)), scripted(generator, *job, WIDE)
    )


def test_a_prompt_whose_rows_are_waiting_moves_whole():
    """The long prompt's first row ends, and then its slot moves while only short ones are live."""
    generator = tiny.backend().model.generator
    lengths = [[3] * 8, [9] * 8, [9] * 8, [9] * 8, [1] + [4] * 7]
    job = some_prompts((5, 5, 5, 5, 20), shared=0), lengths
    assert_same(
        scripted(generator, *job, SamplingPlan(33, 5, 64, False)), scripted(generator, *job, WIDE)
    )


def test_a_burst_visits_the_host_once(backend, monkeypatch):
    visits, read = [], Decoder.read
    monkeypatch.setattr(Decoder, "read", lambda *args: (visits.append(1), read(*args)))
    generator = replace(backend.model.generator, burst=8)
    assert max(len(sequence.ids) for sequence in write(generator, some_prompts(), WIDE)) == 14
    assert len(visits) == 2


def test_a_long_completion_does_not_hold_up_the_rest():
    requests = [Request((1,), 100 if i == 0 else 2, (i,)) for i in range(100)]
    scheduler = Scheduler(start_sequences(requests, Sampling(1, 1.0, lambda _: False)), 4, 4)
    steps = 0
    while scheduler.busy:
        scheduler.admit()
        for row in scheduler.rows:
            row.append(5, -1.0)
        scheduler.retire()
        steps += 1
    assert steps == 100  # Fixed batches of four would take 148.


def test_without_the_private_operator_sampling_falls_back_and_says_so(
    on_operators, monkeypatch, caplog
):
    backend = on_operators

    def missing(*_):
        raise AttributeError("no such operator")

    expected = write(backend.model.generator, some_prompts(), WIDE)
    monkeypatch.setattr(sampling_copy, "_pack", missing)
    monkeypatch.setattr(sampling_copy, "_can_pack", sampling_copy._can_pack.__wrapped__)
    assert_same(
        write(backend.model.generator, some_prompts(), replace(WIDE, merged=True)), expected
    )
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
    sampling = Sampling(1, 2.0, bool, **cuts)
    tokens, logprobs = choose_tokens(logits.expand(draws, -1), uniforms, sampling)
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
