"""Which demonstrations a warm-up takes, and what it costs to tokenise them."""

from types import SimpleNamespace

import pytest

from groupwise import Config, UsageError
from groupwise.rollout import supervision
from groupwise.rollout.episodes.formats import PLAIN_TOOLS
from groupwise.rollout.rendering import Renderer
from groupwise.tasks.registry import load_grader
from groupwise.training.warm_up import WarmUpStage
from tests.helpers import tiny
from tests.helpers.rows import to_problem

TURNS = "{% for m in messages %}{{ m.role[0] }}:CONTENT</s>\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}a:{% endif %}"
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}
LOOKING = [
    {"role": "user", "content": "Do look it up."},
    {"role": "assistant", "content": "I look.", "tool_calls": [CALL]},
    {"role": "tool", "name": "look", "content": "7"},
    {"role": "assistant", "content": "7"},
]


def template(content="{{ m.content }}"):
    return TURNS.replace("CONTENT", content) + OPENING


def stage(rows, context=None, chat_template=None, **options):
    options |= {"sft_epochs": 1, "sft_replay": 0}
    config = Config(tokenizer=tiny.tokenizer(chat_template or template()), **options)
    parts = SimpleNamespace(
        grader=load_grader(config),
        renderer=Renderer(config),
        collector=SimpleNamespace(
            stop=SimpleNamespace(ids=frozenset({tiny.EOS})), image_bytes=lambda _: 0
        ),
        backend=SimpleNamespace(info=SimpleNamespace(context_length=context)),
    )
    return WarmUpStage(parts, [to_problem(row, "row") for row in rows], config, config)


def chat(turns):
    roles = enumerate(["user", "assistant"] * turns)
    return {"messages": [{"role": role, "content": f"{n}|{n}"} for n, role in roles]}


@pytest.mark.parametrize(
    ("content", "targets"),
    [
        ("{{ m.content }}", 1),
        ("{{ loop.index }}. {{ m.content }}", 1),
        ("{{ m.content if loop.last else m.content.split('|')[0] }}", 7),
        ("{{ m.content if loop.revindex < 9 else '' }}", 3),
    ],
    ids=["plain", "numbered", "rewrites the last turn", "forgets far back"],
)
def test_a_long_conversation_is_tokenised_as_it_would_be_turn_by_turn(
    monkeypatch, content, targets
):
    warm_up = stage([chat(7)], chat_template=template(content), sft_batch_size=1)
    quick = warm_up.targets(0)
    monkeypatch.setattr(supervision, "FEW_TURNS", 99)
    assert quick == warm_up.targets(0)
    assert (len(quick) > 1) == (targets > 1)


def test_the_text_that_is_rendered_grows_linearly_with_the_turns(monkeypatch):
    written, write = [], Renderer.write

    def counting(self, messages, *rest, **options):
        written[-1] += len(messages)
        return write(self, messages, *rest, **options)

    monkeypatch.setattr(Renderer, "write", counting)
    for turns in (20, 80):
        written.append(0)
        stage([chat(turns)], sft_batch_size=1).targets(0)
    assert written[1] < 4.5 * written[0]


@pytest.mark.parametrize(
    ("limit", "long"),
    [
        ({"context": 30}, {"prompt": "Hi", "completion": "7" * 22}),
        ({"max_prompt_length": 12}, {"prompt": "7" * 7, "completion": "7"}),
    ],
)
def test_what_is_too_long_is_left_out_of_the_epoch_and_all_of_it_is_refused(limit, long, caplog):
    just_fits = {name: text[1:] if len(text) > 2 else text for name, text in long.items()}
    warm_up = stage([long, just_fits, long], sft_batch_size=1, **limit)
    assert [problem.columns for problem in warm_up.problems] == [just_fits]
    assert len(warm_up.steps) == 1
    assert "2 of 3 demonstrations are too long" in caplog.text
    with pytest.raises(UsageError, match="1 of 1 demonstrations are too long"):
        stage([long], **limit)


@pytest.mark.parametrize("prompt_format", ["plain", "raw"])
def test_a_format_that_drops_calls_is_refused_before_any_step(prompt_format):
    rows = [chat(1)] * 3 + [{"messages": LOOKING}]
    with pytest.raises(UsageError, match="does not write that call"):
        stage(rows, prompt_format=prompt_format)


@pytest.mark.parametrize("adapter", ["", PLAIN_TOOLS], ids=["chosen for the row", "given"])
def test_the_plain_tool_format_teaches_the_call(adapter):
    warm_up = stage([{"messages": LOOKING}], chat_template=adapter + template())
    assert '<tool_call>{"name": "look"' in tiny.tokenizer().decode(warm_up.targets(0)[0].ids)
