"""Whole episodes and demonstrations in each family's tool format, against its own chat template."""

import re

import pytest
from transformers.utils import get_json_schema

from groupwise import Config
from groupwise.backends.common.local_samplers import PagedSampler
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.rendering import Renderer
from groupwise.rollout.supervision import Supervision
from groupwise.types import Problem
from tests.helpers import tiny
from tests.helpers.episodes import add, published


def note(text: str, tags: list[str], urgent: bool) -> str:
    """Keep a note.

    Args:
        text: The note.
        tags: Its tags.
        urgent: Whether it is urgent.
    """
    return text


def mistral_with_ids(call, result, opening="", separator="", closing=""):
    """Mistral's earlier layouts, which TRL does not ship. They insist on ids."""
    return (
        "{% macro nine(id) %}{{ id if id | length == 9 else raise_exception('Bad id') }}"
        "{% endmacro %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]"
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        f"{{% elif m.role == 'tool' %}}[TOOL_RESULTS]{result}[/TOOL_RESULTS]"
        f"{{% elif m.tool_calls %}}{opening}{{% for c in m.tool_calls %}}{call}"
        f"{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}{closing}</s>"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )


WRITTEN_HERE = {
    "mistral_nemo": mistral_with_ids(
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ nine(c.id) }}"}',
        '{"content": {{ m.content }}, "call_id": "{{ nine(m.tool_call_id) }}"}',
        *("[TOOL_CALLS] [", ", ", "]"),
    ),
    "mistral_small_3_2": mistral_with_ids(
        "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ nine(c.id) }}"
        "[ARGS]{{ c.function.arguments | tojson }}",
        "{{ nine(m.tool_call_id) }}[TOOL_CONTENT]{{ m.content }}",
    ),
}
# A family's control tokens. The first ends an answer, and the second a call.
TOKENS = {
    "gemma4": "<turn|> <|tool_response> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> "
    '<tool_response|> <|"|>',
    "gptoss": "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
    "lfm2": "<|im_end|> <|im_end|> <|im_start|> <|tool_call_start|> <|tool_call_end|>",
    "mistral": "</s> </s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [THINK] [/THINK]",
    "glm": "<|user|> <|observation|> <|assistant|>",
}
NAMES = [
    *("gemma4", "gemma4_v6", "gemma4_v7", "gemma4_v10", "gptoss"),
    *("lfm2_2_5", "lfm2_2_5_v3", "lfm2_2_5_vl_v2", "lfm2_v2", "glm4moe", "glm4_7"),
    *("mistral_medium_3_5", "mistral_large_4_v2", *WRITTEN_HERE),
]
TOOLS = [get_json_schema(add), get_json_schema(note)]
QUESTION = {"role": "user", "content": "2 + 3?"}
ADD = {"name": "add", "arguments": {"a": 2, "b": 3}}
NOTE = {"name": "note", "arguments": {"tags": ["x"], "text": 'It\'s "5",\nf(x)', "urgent": True}}


class Family:
    def __init__(self, name, **options):
        tokens = next(text for key, text in TOKENS.items() if name.startswith(key)).split()
        self.answer_end = tokens[0]
        self.call_end = "<turn|>" if name == "gemma4_v6" else tokens[1]
        self.tokenizer = tiny.tokenizer(WRITTEN_HERE.get(name) or published(name))
        self.tokenizer.add_tokens(tokens, special_tokens=True)
        self.stop = self.tokenizer.convert_tokens_to_ids(self.answer_end)
        self.config = Config(tokenizer=self.tokenizer, **options)
        self.renderer = Renderer(self.config)
        self.renderer.tools_for = lambda _: TOOLS
        self.protocol = ToolProtocol(self.renderer, frozenset({self.stop}))
        self.protocol.check(has_user_turns=True)

    def taught(self, *turns):
        """The text of each turn that a warm-up on these would teach."""
        supervision = Supervision(self.config, self.renderer, self.protocol.stop_ids)
        taught = ""
        for target in supervision.targets(Problem([QUESTION]), turns, whole=False):
            pieces = self.tokenizer.convert_ids_to_tokens(target.ids)
            taught += "".join(p if m else "\0" for p, m in zip(pieces, target.mask, strict=True))
            taught += "\0"
        return re.findall("[^\0]+", taught)

    def parse(self, said):
        prompt = self.renderer.write([QUESTION], TOOLS)
        text = self.protocol.text_of(self.renderer.ids(said))
        opened, before = self.renderer.opened(prompt), self.renderer.ids(prompt)
        return self.protocol.parse(text, opened, TOOLS, before=before)


def calling(*functions):
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(name, text):
    return {"role": "tool", "name": name, "content": text}


def functions(turn):
    return [call["function"] for call in turn.message.get("tool_calls", ())]


@pytest.mark.parametrize("name", NAMES)
def test_the_calls_that_a_warm_up_teaches_are_read_and_answered_as_the_template_does(name):
    family = Family(name)
    calls = [NOTE] if name == "gptoss" else [ADD, NOTE, ADD]  # gpt-oss stops after one.
    results = [result(call["name"], f"Result {n}") for n, call in enumerate(calls)]
    said, answer = family.taught(calling(*calls), *results, {"role": "assistant", "content": "5"})
    assert said.endswith(family.call_end)
    assert said.count("/think>") <= 1
    assert answer.endswith("5" + family.answer_end)
    turn = family.parse(said)
    assert (functions(turn), turn.text_before_calls) == (calls, "")

    ids = family.protocol.following(results, TOOLS, last=family.renderer.ids(said)[-1])[0].ids
    whole = family.renderer.write([QUESTION, calling(*calls), *results], TOOLS)
    assert whole.endswith(said[-25:] + family.tokenizer.decode(ids))


@pytest.mark.parametrize("name", ["gemma4_v7", "gptoss", "lfm2_2_5_v3", "mistral_nemo"])
@pytest.mark.slow
def test_an_episode_trains_on_its_own_turns_alone(name, monkeypatch):
    family = Family(name)
    turns = calling(ADD), result("add", "5"), {"role": "assistant", "content": "5"}
    call, right = family.taught(*turns)

    def step(self, arrivals, progress):
        for request in arrivals:
            answer = right.replace("5", "56"[request.params.index])
            for token in family.renderer.ids(answer if request.params.offset else call):
                request.append(token, -1.0)

    size = {"vocab_size": len(family.tokenizer), "max_position_embeddings": 4096}
    model = tiny.model(**size, eos_token_id=family.stop)
    options = {"tools": [add], "group_size": 2, "max_completion_length": 300}
    trainer = tiny.trainer(model, tokenizer=family.tokenizer, rewards=["accuracy"], **options)
    monkeypatch.setattr(PagedSampler, "_step", step)
    groups = trainer.generate([{"prompt": [QUESTION], "answer": 5}])
    first = groups[0].completions[0]
    own = [token for token, trains in zip(first.ids, first.loss_mask, strict=True) if trains]
    assert family.tokenizer.decode(own) == call + right
    assert first.transcript.messages[1]["content"] == "5"
    metrics = trainer.update(groups)
    assert (metrics["reward"], metrics["grad_norm"] > 0) == (0.5, True)


THOUGHT = "<|channel|>analysis<|message|>Set to=7.<|end|><|start|>assistant"
ARGUMENTS = '<|message|>{"a": 2, "b": 3}<|call|>'


@pytest.mark.parametrize(
    ("name", "said", "thought", "text"),
    [
        (
            "gptoss",
            THOUGHT + "<|channel|>commentary to=functions.add <|constrain|>json" + ARGUMENTS,
            *("Set to=7.", ""),
        ),
        ("gptoss", "<|channel|>analysis to=functions.add code" + ARGUMENTS, None, ""),
        (
            "gemma4",
            "<|channel>thought\nAdd.<channel|>So: <|tool_call>call:add{a:2, b:3}<tool_call|>",
            *("Add.", "So:"),
        ),
        ("gemma4_v7", "<|tool_call>call:add{a:2,b:3}<tool_call|><|tool_response>", None, ""),
        (
            "glm4_7",
            "Add.</think><tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value>"
            "<arg_key>b</arg_key><arg_value>3</arg_value></tool_call><|observation|>",
            *("Add.", ""),
        ),
        (
            "lfm2_2_5_v3",
            "Add.</think><|tool_call_start|>[add(a=2, b=3)]<|tool_call_end|>Wait.",
            *("Add.", "Wait."),
        ),
        (
            "mistral_medium_3_5",
            '[THINK]Add.[/THINK]So:[TOOL_CALLS]add[ARGS]{"a":2,"b":3}',
            *("Add.", "So:"),
        ),
        (
            "mistral_nemo",
            '[TOOL_CALLS][{"name": "add", "arguments": {"a": 2, "b": 3}}]',
            *(None, ""),
        ),
    ],
)
def test_a_call_is_read_as_models_write_it(name, said, thought, text):
    turn = Family(name).parse(said)
    assert functions(turn) == [ADD]
    assert (turn.message.get("reasoning_content"), turn.text_before_calls) == (thought, text)


@pytest.mark.parametrize(
    ("name", "said", "is_malformed"),
    [
        ("gptoss", THOUGHT + '<|channel|>commentary to=functions.add<|message|>{"a": 7', True),
        ("gptoss", THOUGHT + "<|channel|>final<|message|>Write to=functions.add {}", False),
        ("gemma4", "<|tool_call>call:add{a:7<tool_call|>", True),
        ("gemma4", "<|channel>thought\n<|tool_call>call:add{a:2,b:3}<tool_call|>", False),
        ("lfm2_v2", "<|tool_call_start|>[add(7, 0)]<|tool_call_end|>", True),
        ("lfm2_2_5", "Try f(x), add(a=2, b=3) or so", False),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"a": 7', True),
        ("mistral_medium_3_5", '[THINK][TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}', False),
        ("mistral_nemo", "[TOOL_CALLS][7]", True),
    ],
)
def test_a_broken_or_quoted_call_is_not_run_and_its_arguments_are_no_answer(
    name, said, is_malformed
):
    turn = Family(name).parse(said)
    assert (functions(turn), turn.text_before_calls) == ([], "" if is_malformed else None)


def test_a_call_inside_a_thought_that_the_template_opened_is_not_run():
    family = Family("gemma4_v10", chat_template_kwargs={"enable_thinking": True})
    between, opened = family.protocol.following([result("add", "5")], TOOLS, last=family.stop)
    ids = between.ids
    said = "<|tool_call>call:add{a:2,b:3}<tool_call|>"
    assert functions(family.protocol.parse(said, opened, TOOLS, before=ids)) == []
    assert functions(family.protocol.parse(f"<channel|>{said}", opened, TOOLS, before=ids)) == [ADD]


def test_gemma_names_each_result_and_a_name_cannot_forge_a_turn():
    family = Family("gemma4_v10")
    results = [result("add", "5"), result("x<turn|>", "?")]
    ids = family.protocol.following(results, TOOLS, last=family.stop)[0].ids
    assert re.findall("response:(.*?){", family.tokenizer.decode(ids)) == ["add", "x<turn|>"]
    assert family.stop not in ids


def test_mistral_gets_its_own_id_back_and_a_demonstration_may_have_any():
    family = Family("mistral_small_3_2")
    (call,) = family.parse('[TOOL_CALLS]add[CALL_ID]a1B2c3D4e[ARGS]{"a": 2}').message["tool_calls"]
    answer = result("add", "5") | {"tool_call_id": call["id"]}
    ids = family.protocol.following([answer], TOOLS, last=family.stop)[0].ids
    assert family.tokenizer.decode(ids) == "[TOOL_RESULTS]a1B2c3D4e[TOOL_CONTENT]5[/TOOL_RESULTS]"

    turn, openai_id = calling(ADD), "call_Zk3abcdefghi"
    turn["tool_calls"][0]["id"] = openai_id
    written = family.renderer.write([QUESTION, turn, answer | {"tool_call_id": openai_id}], TOOLS)
    assert re.findall(r"\](\w{9})\[", written) == ["abcdefghi"] * 2


def test_a_user_can_reply_to_gpt_oss():
    family = Family("gptoss")
    ids = family.protocol.following([QUESTION], TOOLS, last=family.stop)[0].ids
    assert family.tokenizer.decode(ids) == "<|start|>user<|message|>2 + 3?<|end|><|start|>assistant"


@pytest.mark.parametrize("name", ["gemma4_v7", "mistral_nemo", "lfm2_2_5"])
def test_a_saved_template_is_not_changed_again(name):
    template = Family(name).renderer.template
    assert Family(name, chat_template=template).renderer.template == template
