"""Faults in tokens and sampling that GRPO trainers have shipped."""

import json
from collections import Counter

import pytest
import torch
from transformers import AutoTokenizer

import groupwise
from groupwise import UsageError
from groupwise.backends.common.planner import LearningPlan
from groupwise.eval.collectors import load_collector
from groupwise.rewards.protocol import Context
from groupwise.tasks.registry import load_grader
from groupwise.types import ModelInput, SampleGroup
from tests.helpers import tiny
from tests.helpers.tiny import BOS, EOS, TURN

PLAN = LearningPlan(4096, 64, checkpointing=False)
BOTH_PATHS = pytest.mark.parametrize("fast_path", [True, False])


@pytest.mark.parametrize(
    ("prompt_format", "text"), [("chat", "hi"), ("plain", "hi"), ("raw", "hi"), ("raw", "<s>hi")]
)
def test_one_bos_in_training_and_evaluation(prompt_format, text):
    (group,) = tiny.trainer(prompt_format=prompt_format).generate([text])
    assert group.prompt.ids[0] == BOS
    assert group.prompt.ids.count(BOS) == 1
    evaluating = load_collector(tiny.config(prompt_format=prompt_format))
    assert evaluating.prompts([group.problem])[0].ids == group.prompt.ids


def test_the_saved_tokenizer_gives_the_training_ids():
    trainer = tiny.trainer(chat_template="{{ bos_token }}Q: {{ messages[0].content }} A:")
    (group,) = trainer.generate(["hi"])
    trainer.save("adapter")
    saved = AutoTokenizer.from_pretrained("adapter").apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True, return_dict=False
    )
    assert tuple(saved) == group.prompt.ids


@BOTH_PATHS
@pytest.mark.parametrize("where", ["config", "generation_config"])
def test_every_eos_id_is_honoured(fast_path, where):
    model = tiny.scripted_model([0, 7, TURN, 0, 0])
    getattr(model, where).eos_token_id = [EOS, TURN]
    (group,) = tiny.trainer(model, prompt_format="raw", fast_path=fast_path).generate(["x"])
    for completion in group.completions:
        assert (completion.ids, completion.loss_mask) == ((7, TURN), (True, True))
        assert completion.finish_reason == "stop"


@BOTH_PATHS
def test_pad_equal_to_eos_masks_nothing(fast_path):
    options = {"tokenizer": tiny.tokenizer(pad_token="</s>"), "fast_path": fast_path}
    model = tiny.scripted_model([0, 0, 0, 5, EOS, EOS, EOS])
    (group,) = tiny.trainer(model, prompt_format="raw", **options).generate(["x</s>y"])
    assert group.prompt.ids[2] == EOS
    assert (group.completions[0].ids, group.completions[0].loss_mask) == ((5, EOS), (True, True))

    backend = tiny.backend(tiny.model(pad_token_id=EOS), **options)
    actual, _ = tiny.scored(backend, [SampleGroup(group.prompt, (tiny.sample_of((5, EOS)),))], PLAN)
    torch.testing.assert_close(
        actual, tiny.own_logprobs(backend.model.policy.model, group.prompt.ids, (5, EOS))
    )


@BOTH_PATHS
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_longer_neighbour_changes_nothing(kind, fast_path):
    backend = tiny.backend(kind, fast_path=fast_path)
    short, long = tiny.sample_of((8, 9)), tiny.sample_of(range(10, 90))
    alone, _ = tiny.scored(backend, [SampleGroup(ModelInput((5, 6)), (short,))], PLAN)
    crowd = [
        SampleGroup(ModelInput(tuple(range(5, 95))), (long,)),
        SampleGroup(ModelInput((5, 6)), (long, short)),
    ]
    torch.testing.assert_close(tiny.scored(backend, crowd, PLAN)[0][-2:], alone, atol=1e-4, rtol=0)

    by_itself = tiny.sample(backend, [(5, 6)])[0][0]
    in_company = tiny.sample(backend, [(5, 6), range(5, 95)])[0][0]
    assert in_company.logprobs == pytest.approx(by_itself.logprobs, abs=1e-4)


@pytest.mark.parametrize(("opening", "expected"), [("<think>\n", 1.0), ("", 0.0)])
def test_a_think_tag_that_the_template_opens_counts(opening, expected):
    script = [0] * (1 + len(opening)) + [*tiny.ids_of("work</think>4"), EOS]
    trainer = tiny.trainer(
        tiny.scripted_model(script),
        chat_template="{{ bos_token }}{{ messages[0].content }}{{ opening }}",
        chat_template_kwargs={"opening": opening},
        rewards="reasoning_format",
        max_completion_length=20,
    )
    groups = trainer.generate(["x"])
    assert groups[0].completions[0].text == "work</think>4"
    assert load_grader(trainer.config).score(groups, Context())[0][0].reward == expected


def test_a_long_prompt_is_dropped_and_counted_or_refused_and_never_cut(model_folder, caplog):
    rows = [{"prompt": "x" * 2000, "answer": 1}, {"prompt": "short", "answer": 1}]
    options = {"max_prompt_length": 512, "max_completion_length": 4}
    run = groupwise.train(model=model_folder, data=rows, steps=1, **options)
    assert "1 of 2 prompts are longer than 512 tokens" in caplog.text
    lines = (run.path / "samples.jsonl").read_text().splitlines()
    assert {json.loads(line)["prompt"] for line in lines} == {"short"}
    with pytest.raises(UsageError, match="longer than 512 tokens"):
        tiny.trainer(**options).generate(["x" * 2000])


def test_training_is_on_the_sampled_ids_not_on_their_text(monkeypatch):
    two_tokens = tiny.ids_of("ab")
    assert len(tiny.tokenizer()("ab", add_special_tokens=False).input_ids) == 1
    trainer = tiny.trainer(tiny.scripted_model([0, *two_tokens, EOS]), prompt_format="raw")
    learner, seen = tiny.backend_of(trainer).learner, []
    work = learner.forward_backward
    monkeypatch.setattr(learner, "forward_backward", lambda *a: seen.extend(a[0]) or work(*a))
    trainer.update(trainer.generate(["x"]), [[1, 0, 0, 0]])
    assert [target.ids for target in seen[0].samples] == [(*two_tokens, EOS)] * 4


@BOTH_PATHS
def test_the_models_generation_config_is_ignored(fast_path):
    model = tiny.model(initializer_range=0.4)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, temperature=0.1)
    trainer = tiny.trainer(model, group_size=2000, max_completion_length=1, fast_path=fast_path)
    (group,) = trainer.generate(["hello"])
    counts = Counter(completion.ids[0] for completion in group.completions)
    expected = model(torch.tensor([group.prompt.ids])).logits[0, -1].softmax(-1).tolist()
    assert max(expected) < 0.8
    assert [counts[token] / 2000 for token in range(tiny.VOCABULARY)] == pytest.approx(
        expected, abs=0.03
    )


def test_no_two_samples_share_a_seed_and_a_run_repeats():
    def draw(trainer):
        return [each.ids for group in trainer.generate(["hi", "hi"]) for each in group.completions]

    trainer = tiny.trainer()
    first, again = draw(trainer), draw(trainer)
    trainer.update(trainer.generate(["hi"]), [[0, 0, 0, 0]])
    assert len({*first, *again, *draw(trainer), *draw(tiny.trainer(seed=1))}) == 32
    assert draw(tiny.trainer()) == first


@BOTH_PATHS
def test_checkpointing_leaves_sampling_and_its_cache_alone(fast_path):
    def rollout(checkpointing):
        trainer = tiny.trainer(gradient_checkpointing=checkpointing, fast_path=fast_path)
        trainer.update(trainer.generate(["hello"]), [[1, 0, 0, 0]])
        work = []
        embeddings = tiny.backend_of(trainer).model.policy.causal_lm.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, inputs, __: work.append(inputs[0].numel()))
        return [each.ids for each in trainer.generate(["hello"])[0].completions], work

    tokens, work = rollout(True)
    assert (tokens, work) == rollout(False)
    assert max(work[1:]) <= 4  # After the prefill, one token for each row.
