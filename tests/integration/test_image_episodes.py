"""Episodes in which tools, environments and agents show images, against transformers' own pass."""

import string
from itertools import chain, compress
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText

import groupwise
from groupwise import Config, Trainer
from groupwise.algorithm.branches import completion_logprobs
from groupwise.backends.pytorch.model.vision import Vision
from groupwise.backends.sampler import Sampler
from groupwise.rollout.episodes.protocol import ToolProtocol, Turn
from groupwise.runs.folder import read_log
from groupwise.system.images import pixels
from tests import ROOT
from tests.helpers import vision
from tests.helpers.episodes import call, script

FIRST, SECOND, THIRD = vision.picture(1), vision.picture(2, (16, 40)), vision.picture(3)
AGENTS = ROOT / "tests" / "data" / "agents" / "bare.py"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.publish_for_turns(tmp_path_factory.mktemp("model"))


@pytest.fixture
def requests(monkeypatch):
    """All that reach the sampler."""
    seen, submit = [], Sampler.submit
    monkeypatch.setattr(Sampler, "submit", lambda *a: seen.append(submit(*a)) or seen[-1])
    return seen


@pytest.fixture
def encoded(monkeypatch):
    seen, encode = [], Vision.encode
    monkeypatch.setattr(Vision, "encode", lambda *a: seen.append(a[1].digest) or encode(*a))
    return seen


def spread(completions, **_):
    return [index % 2 for index in range(len(completions))]


class Gallery:
    """Shows an image at the start, as its tool's result, and in its user's turn."""

    def reset(self):
        return [{"type": "image", "image": FIRST}, {"type": "text", "text": " Look."}]

    def look(self) -> list:
        """Look."""
        return [{"type": "text", "text": "Here "}, {"type": "image", "image": SECOND}]

    def user_turn(self, message):
        return THIRD


def assert_learned_as_in_transformers(trainer, folder, group, requests, pictures_by_turn):
    (learned,) = completion_logprobs(trainer._parts.backend.model.logprobs, [group])
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), vision.processor(folder)
    for index, (completion, logprobs) in enumerate(zip(group.completions, learned, strict=True)):
        turns = [request for request in requests if request.params.index == index]
        expected = []
        for turn, pictures in zip(turns, pictures_by_turn, strict=True):
            inputs = vision.stock_inputs_for_ids(processor, turn.input.ids, pictures)
            with torch.no_grad():
                expected += vision.own_logprobs(model, inputs, turn.ids).tolist()
        mask = completion.loss_mask
        assert list(compress(completion.ids, mask)) == list(chain(*(turn.ids for turn in turns)))
        assert list(compress(completion.logprobs, mask)) == pytest.approx(expected, abs=1e-4)
        assert list(compress(logprobs, mask)) == pytest.approx(expected, abs=1e-4)
        assert completion.transcript.tokens == len(turns[-1].context) - len(turns[0].input)


@pytest.mark.parametrize(
    "kind", ["idefics3", *(pytest.param(k, marks=slow) for k in ("qwen3_vl", "qwen3_5", "gemma3"))]
)
def test_only_sampled_ids_are_learned_and_each_image_is_encoded_once(
    kind, requests, encoded, monkeypatch
):
    def parse(self, text, opened, tools, *, before=()):
        """A random model writes no call, so its first turn is taken for one."""
        if "Here" in self._tokenizer.decode(before):
            return Turn({"role": "assistant", "content": text})
        made = {"type": "function", "function": {"name": "look", "arguments": {}}}
        return Turn({"role": "assistant", "content": "", "tool_calls": [made]}, "")

    folder = vision.publish_for_turns("model", kind)
    options = {"group_size": 3, "max_turns": 3, "max_completion_length": 300, "beta": 0.1}
    options |= {"stop": list(string.ascii_letters), "rewards": [spread]}
    trainer = Trainer(Config(model=folder, environment=Gallery, **options))
    monkeypatch.setattr(ToolProtocol, "parse", parse)
    requests.clear()  # The start-up probe's.
    (group,) = trainer.generate(["Go "])

    shown = [FIRST, SECOND, THIRD]
    assert_learned_as_in_transformers(
        trainer, folder, group, requests, [shown[:1], shown[:2], shown]
    )
    assert trainer.update([group])["grad_norm"] > 0
    assert len(encoded) == len(set(encoded)) == 3
    assert list(map(pixels, group.completions[0].transcript.images)) == [SECOND, THIRD]


def test_the_model_reads_what_transformers_renders_and_each_reader_gets_its_form(
    folder, requests, monkeypatch
):
    processor, seen = vision.processor(folder), []
    script(
        monkeypatch, lambda text, _: "Hm" if "Here" in text else call("look"), processor.tokenizer
    )

    def reward(completions):
        seen.extend(completions)
        return spread(completions)

    options = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_turns": 3}
    options |= {"max_completion_length": 400, "overlong_buffer": 1.0, "rewards": [reward]}
    run = groupwise.train(model=folder, data=["Go "], environment=Gallery, output="run", **options)

    def said(role, *parts):
        content = [{"type": "image"} if p is None else {"type": "text", "text": p} for p in parts]
        return {"role": role, "content": content}

    last = requests[-1]
    system = processor.tokenizer.decode(last.input.ids).removeprefix("<s>s:").partition("</s>")[0]
    messages = [said("system", system), said("user", "Go ", None, " Look.")]
    messages += [said("assistant", call("look")), said("user", "Result: Here ", None)]
    messages += [said("assistant", "Hm"), said("user", None)]
    stock = vision.stock_conversation(processor, messages, [FIRST, SECOND, THIRD])
    assert list(last.input.ids) == stock["input_ids"][0].tolist()

    assert seen[-1][1]["content"] == Gallery().look()
    assert seen[-1][3]["content"] == [{"type": "image", "image": THIRD}]
    (row, _) = read_log(run, "samples")
    assert row["messages"][1]["content"] == f"Here {vision.image(2, (16, 40)).tag}"
    assert len(str(row)) < 1500
    first = vision.stock_conversation(processor, messages[:2], [FIRST])
    used = len(last.context) - first["input_ids"].shape[1]
    assert run.metrics[0]["overlong_penalty"] == pytest.approx(used / 400)


@pytest.fixture
def play(folder, monkeypatch):
    """Return the transcript of an episode whose every turn calls `look`."""

    def play(budget=300, **options):
        options = {"group_size": 2, "max_turns": 2, "max_completion_length": budget} | options
        trainer = Trainer(Config(rewards=[spread], **{"model": folder} | options))
        script(monkeypatch, lambda *_: call("look"), trainer._parts.renderer.tokenizer)
        return trainer.generate(["Go"])[0].completions[0].transcript

    return play


@slow
def test_an_image_that_can_never_fit_ends_the_episode_with_one_warning(play, caplog):
    def look() -> list:
        """Look."""
        return [vision.picture(1, (64, 64))]

    model = vision.publish_for_turns("grid", "qwen3_vl")
    settings = Path(model, "preprocessor_config.json")
    settings.write_text(settings.read_text().replace("2048", "4096"))
    transcript = play(60, model=model, tools=[look])
    assert (transcript.ending, transcript.turns) == ("length", 1)
    assert (
        sum("takes 64 tokens, but an episode may have only 60" in m for m in caplog.messages) == 1
    )


@slow
def test_a_bad_image_is_a_tools_error_and_an_environments_failure(play):
    damaged = [{"type": "image", "image": b"Hello"}]

    def look() -> list:
        """Look."""
        return damaged

    class Broken(Gallery):
        def reset(self):
            return damaged

    transcript = play(tools=[look])
    assert transcript.errors == 2
    assert "returned is in none of the formats" in transcript.messages[1]["content"]
    assert "reset failed. The image that it returned is in" in play(environment=Broken).failure


@slow
def test_an_agents_images_are_learned_on_later_turns_too(folder, requests, encoded):
    FIRST.save("first.png")
    SECOND.save("second.png")
    options = {"group_size": 2, "max_completion_length": 200, "rewards": [spread]}
    trainer = Trainer(Config(model=folder, agent=f"{AGENTS}:showing", **options))
    requests.clear()
    (group,) = trainer.generate(["Look"])

    by_turn = [[FIRST], [FIRST], [FIRST, SECOND]]
    assert_learned_as_in_transformers(trainer, folder, group, requests, by_turn)
    first, second, third = (request for request in requests if request.params.index == 0)
    assert third.input.keys[: len(second.context)] == second.context.keys
    assert group.prompt == first.input
    assert list(map(pixels, group.completions[0].transcript.images)) == [FIRST, SECOND]
    assert trainer.update([group])["grad_norm"] > 0
    assert len(encoded) == 2


@slow
@pytest.mark.parametrize("name", ["reading", "ask"])
def test_an_agent_gets_its_rows_image_and_is_warmed_up_and_planned_with_it(
    name, folder, jsonl, requests, encoded, capsys
):
    rows = jsonl("data/rows.jsonl", [{"prompt": "What?", "image": "first.png", "answer": "7"}])
    turns = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "7"}]
    shown = jsonl("data/shown.jsonl", [{"messages": turns, "image": "third.png"}])
    FIRST.save("data/first.png")
    THIRD.save("data/third.png")
    options = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_completion_length": 8}
    options |= {"sft_data": shown, "sft_steps": 1, "sft_replay": 0, "rewards": [spread]}
    groupwise.train(model=folder, data=rows, agent=f"{AGENTS}:{name}", output="run", **options)

    sends_it, printed = name == "reading", " ".join("".join(capsys.readouterr()).split())
    expected = vision.stock_inputs(vision.processor(folder), [*[FIRST] * sends_it, "What?"])
    assert list(requests[-1].input.ids) == expected["input_ids"][0].tolist()
    assert encoded == [vision.image(3).digest, *[vision.image(1).digest] * sends_it]
    assert ("tokens each; the vision encoder" in printed) == sends_it
    assert printed.count("has an image, but the agent sent none") == (not sends_it)
