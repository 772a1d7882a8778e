"""Published conversations: what the model is shown, what it learns, and what is refused."""

import csv
import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from groupwise import Config, UsageError
from groupwise.data.ambiguity import tolerated
from groupwise.data.demonstrations import reference_turns
from groupwise.data.messages import as_openai
from groupwise.data.splits import training_problems
from groupwise.rewards.builtin import Attempt
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.rendering import Renderer
from groupwise.rollout.unseen import check_unseen
from groupwise.tasks.registry import load_grader
from groupwise.training.warm_up import WarmUpStage
from groupwise.types import Completion, Group
from tests.helpers import tiny
from tests.helpers.layouts import (
    ASKED,
    CALL,
    CALLING,
    FUNCTION,
    RESULT,
    TEMPLATE,
    TEXT_CALL,
    TOLD,
    TOOLS,
    WITH_TOOLS,
    assistant,
    calls,
    corrected,
    said,
    turn,
    user,
)

CASES = Path(__file__).parents[2] / "data" / "cases"
PUBLISHED_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
OFFER = f"Tools: {json.dumps(TOOLS)}</s>"


def read(data, template=TEMPLATE, **options):
    data = str(CASES / data) if isinstance(data, str | Path) else data
    config = Config(data=data, tokenizer=tiny.tokenizer(template), sft_epochs=1, **options)
    return config, training_problems(config)[0]


def prompts(data, template=TEMPLATE, **options):
    config, problems = read(data, template, **options)
    renderer = Renderer(config)
    check_unseen(problems, config, renderer.render)
    return [renderer.render(problem) for problem in problems]


def taught(data, template=TEMPLATE, **options):
    """Each demonstration's text, in the rows' order, with what is learned in «»."""
    config, problems = read(data, template, sft_replay=0, **options)
    parts = SimpleNamespace(
        grader=load_grader(config),
        renderer=Renderer(config),
        collector=SimpleNamespace(
            stop=SimpleNamespace(ids=frozenset({tiny.EOS})), image_bytes=lambda _: 0
        ),
        backend=SimpleNamespace(info=SimpleNamespace(context_length=None)),
    )
    stage, spell = WarmUpStage(parts, problems, config, config), config.tokenizer.decode
    return [
        spell(target.prompt_ids)
        + "".join(
            ("«{}»" if is_learned else "{}").format(spell([token for token, _ in run]))
            for is_learned, run in groupby(
                zip(target.ids, target.mask, strict=True), lambda p: p[1]
            )
        )
        for problem in stage.problems
        for target in stage._targets_of(problem)
    ]


def golds(data, **options):
    return [problem.answer for problem in read(data, **options)[1]]


def test_a_turn_of_no_weight_is_read_but_not_learned():
    expected = "u:Legs on a spider?</s>a:Six.</s>u:Count again.</s>a:«Eight.</s>»"
    assert taught("unlearned-turns.jsonl") == [expected] * 2


def test_a_last_turn_of_no_weight_is_no_gold_and_the_earlier_ones_are_learned():
    rows = [{"messages": [*corrected()[:3], assistant("Ten.", weight=0)]}]
    assert (golds(rows), taught(rows)) == ([None], ["u:Legs?</s>a:«Six.</s>»"])


def test_weights_hold_in_a_long_conversation():
    pairs = [[user("q"), assistant(str(n), weight=n % 3 > 0)] for n in range(7)]
    texts = [f"«{n}</s>»" if n % 3 else f"{n}</s>" for n in range(6)]
    rows = [{"messages": [message for pair in pairs for message in pair]}]
    assert taught(rows) == ["".join(f"u:q</s>a:{text}" for text in texts)]


def test_only_the_reply_that_is_labelled_good_is_learned_or_a_gold():
    assert taught("kto.jsonl") == ["u:How do I store bread?</s>a:«In a cloth bag.</s>»"]
    assert golds("kto.jsonl") == [None, None, "In a cloth bag."]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Legs?", "output": "Six.", "kto_tag": False},
        {"query": "Legs?", "response": "Six.", "history": [["a", "b"]], "label": "FALSE."},
        {"prompt": [user("Legs?")], "completion": [assistant("Six.")], "label": np.False_},
        {"conversations": [said("human", "Legs?"), said("GPT.", "Six.")], "kto_tag": 0},
        {"prompt": "Legs?", "completion": "Six.", "is_correct": False},
        {"messages": corrected(), "label": False},
        {"messages": corrected(), "weight": 0},
        {"messages": corrected(loss=False)[:2]},
    ],
)
def test_a_bad_reply_gives_way_to_the_answer_column(row):
    assert golds([row]) == [None]
    with pytest.raises(UsageError, match="No row has anything to warm up on"):
        taught([row])
    (text,) = taught([row | {"answer": 8}])
    assert text.partition("«")[2] == "8</s>»"


def test_a_bad_reply_cannot_be_named_as_the_answer():
    with pytest.raises(UsageError, match="row 1 marks its reply as bad"):
        read([{"prompt": "?", "completion": "No.", "label": False}], columns="answer=completion")


def labelled(labels, replies):
    return [
        {"prompt": f"{n}?", "completion": replies[n % len(replies)], "label": labels[n % 2]}
        for n in range(8)
    ]


def test_a_label_that_may_be_a_mark_or_a_class_is_refused():
    assert len(taught(labelled([0, 1], ["no", "yes"]))) == 8
    assert len(taught(labelled([False, True], "abc"))) == 4
    mixed = labelled(["flase", True], "abc")
    for rows in (labelled([0, 1], "abc"), labelled([False, True], ["no", "yes"]), mixed):
        with pytest.raises(UsageError, match=r"row 1 has the label.*hidden_label=label"):
            read(rows)
        assert len(taught(rows, columns="hidden_label=label")) == 8
        assert len(training_problems(Config(data=rows))[0]) == 8  # RL uses neither.


@pytest.mark.parametrize(
    ("name", "thought", "result"),
    [
        ("sharegpt-calls", "", '{"time": "06:40"}'),
        ("legacy-function-call", "", "06:40"),
        ("value-parts", "<think>The table will know.</think>", "06:40"),
    ],
)
def test_published_calls_are_learned_after_the_rows_tools(name, thought, result):
    (text,) = taught(f"{name}.jsonl")
    offer, _, rest = text.partition("</s>")
    assert json.loads(offer.removeprefix("Tools: "))[0]["function"]["name"] == "high_tide"
    assert rest == (
        f'u:High tide at Westhaven?</s>a:«{thought}<call>high_tide{{"port": "Westhaven"}}</s>»'
        f"t:{result}</s>a:«At 06:40.</s>»"
    )


@pytest.mark.parametrize(
    "turns",
    [
        [said("function_call", json.dumps([CALL, CALL]))],
        [said("function_call", f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>" * 2)],
        [turn("tool_call", json.dumps(CALL)), turn("tool_call", CALL)],
        [assistant(None, tool_calls=json.dumps([CALL, TEXT_CALL]))],
        [
            assistant(
                "", tool_calls=[CALL, CALL | {"arguments": json.dumps(TEXT_CALL["arguments"])}]
            )
        ],
    ],
)
def test_parallel_calls_are_one_turn_and_no_gold(turns):
    rows = [{"messages": [ASKED, *turns]}]
    assert taught(rows) == ["u:Tide?</s>a:«" + '<call>tide{"port": "Rye"}' * 2 + "</s>»"]
    assert golds(rows) == [None]


def test_arguments_are_encoded_once_for_a_template_and_once_for_a_server():
    (prompt,) = prompts("string-arguments.jsonl")
    assert '<call>high_tide{"port": "Westhaven"}</s>' in prompt
    sent = assistant("", tool_calls=calls(TEXT_CALL))
    assert as_openai(assistant("", tool_calls=calls(CALL), weight=0)) == sent


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_rl_and_evaluation_offer_the_rows_tools(name):
    (prompt,) = prompts([WITH_TOOLS[name]])
    assert prompt.startswith(f"{OFFER}u:Tide?</s>a:")


def test_tools_are_not_offered_if_hidden_or_listed_already():
    assert prompts("row-tools.jsonl")[0].startswith('Tools: [{"type": "function"')
    row, listed = {"prompt": "?", "tools": TOOLS}, json.dumps(FUNCTION)
    assert prompts([row], columns="hidden_tools=tools") == ["u:?</s>a:"]
    assert prompts([row | {"system": listed}]) == [f"s:{listed}</s>u:?</s>a:"]
    assert prompts([row], prompt_template="{tools}{prompt}") == [f"u:{json.dumps(TOOLS)}?</s>a:"]
    with pytest.raises(UsageError, match="prompt_format is plain"):
        prompts([row], prompt_format="plain")


def test_an_episode_is_offered_only_tools_that_can_be_called():
    config, problems = read([{"prompt": "?", "tools": TOOLS}])
    renderer, other = Renderer(config), {"function": {"name": "book"}}
    renderer.tools_for = lambda _: [other, *TOOLS]
    assert config.tokenizer.decode(renderer.encode(problems)[0].ids) == f"{OFFER}u:?</s>a:"
    renderer.tools_for = lambda _: [other]
    with pytest.raises(UsageError, match="offers the tool tide, but the run can only call book"):
        renderer.encode(problems)


def test_a_rows_template_variables_win_over_the_runs():
    assert taught("row-template-kwargs.jsonl") == [
        "u:Name a red fruit.</s>a:<think></think>«Cherry.</s>»"
    ]
    rows = [
        {"chat_template_kwargs": '{"enable_thinking": false}'},
        {"enable_thinking": "False"},
        {"chat_template_kwargs": {"enable_thinking": None}},
        {},
    ]
    rows = [row | {"prompt": "?"} for row in rows]
    found = prompts(rows, chat_template_kwargs={"enable_thinking": True})
    assert found == ["u:?</s>a:<think></think>"] * 2 + ["u:?</s>a:"] * 2


def test_a_rows_template_variables_hold_in_an_episodes_later_turns():
    config, problems = read([{"prompt": "?", "enable_thinking": value} for value in (False, True)])
    protocol = ToolProtocol(Renderer(config), frozenset({tiny.EOS}))
    found = [protocol.following([ASKED], [], last=tiny.EOS, row=row)[0].ids for row in problems]
    assert config.tokenizer.batch_decode(found) == ["u:Tide?</s>a:<think></think>", "u:Tide?</s>a:"]


def test_with_thinking_off_a_call_is_learned_whole_and_a_thought_is_refused():
    row = {"messages": [ASKED, assistant("", tool_calls=[CALL])], "enable_thinking": False}
    assert taught([row]) == ['u:Tide?</s>a:<think></think>«<call>tide{"port": "Rye"}</s>»']
    with pytest.raises(UsageError, match="thinking turned off"):
        taught([row | {"messages": [ASKED, CALLING]}])


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("m.reasoning_content", "m.other")])
def test_a_thought_is_learned_whether_or_not_the_template_has_a_place_for_it(template):
    assert taught("thinking.jsonl", template) == [
        "u:Half of 18?</s>a:«<think>Two nines are 18.</think>9</s>»",
        "u:Half of 14?</s>a:«<think>Two sevens are 14.</think>7</s>»",
    ]
    for turns in (
        [assistant("9", reasoning="So.")],
        [assistant([{"type": "thinking", "thinking": "So."}, {"type": "text", "text": "9"}])],
        [assistant("So.", channel="analysis"), assistant("9", channel="final")],
    ):
        rows = [{"messages": [ASKED, *turns]}]
        assert taught(rows, template) == ["u:Tide?</s>a:«<think>So.</think>9</s>»"]
        assert golds(rows) == ["9"]


@pytest.mark.parametrize("name", ["llama3_1", "deepseek_r1_distill", "qwen3", "lfm2"])
def test_a_published_template_teaches_the_thought_and_the_call(name):
    template = (PUBLISHED_TEMPLATES / f"{name}.jinja").read_text()
    learned = taught([WITH_TOOLS["ShareGPT"]], template)[0].partition("«")[2]
    assert re.match(r'(<think>)?\s*Look.\s*</think>.*"name": "tide".*"Rye"', learned, re.DOTALL)


def test_calls_get_ids_where_the_template_demands_them_as_mistrals_do():
    demand = "{% if (c.id or '') | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}<call>"
    rows = [WITH_TOOLS["ShareGPT"]]
    assert taught(rows, TEMPLATE.replace("<call>", demand)) == taught(rows)


def test_a_result_is_named_for_its_call():
    both = [{"id": name, "name": name} for name in ("x", "y")]
    template = TEMPLATE.replace("m.role[0]", "m.name or m.role[0]")
    for ids, expected in [("yx", "y:6</s>x:6"), ([None] * 2, "x:6</s>y:6")]:
        results = [RESULT | {"tool_call_id": call_id} for call_id in ids]
        rows = [{"prompt": [ASKED, assistant("", tool_calls=both), *results]}]
        assert expected in prompts(rows, template)[0]


def test_arrows_padding_is_not_learned():
    assert [text.partition("«")[2] for text in taught("null-padding.parquet")] == [
        '<call>high_tide{"port": "Westhaven"}</s>»',
        '<call>book{"berth": 4, "nights": 2}</s>»',
    ]


@pytest.mark.parametrize("layout", ["messages", "completion"])
def test_parquet_a_dataframe_and_a_table_teach_what_json_does(layout, tmp_path):
    book = {"name": "book", "parameters": {"properties": {"stay": {"default": 1}}}}
    replies = [
        (TOOLS, assistant("", tool_calls=calls(CALL))),
        (
            calls(book),
            assistant(
                "", tool_calls=calls({"name": "book", "arguments": {"n": [{"a": "x"}, {"b": "y"}]}})
            ),
        ),
    ]
    rows = [
        {"tools": tools}
        | (
            {"messages": [ASKED, reply]}
            if layout == "messages"
            else {"prompt": [ASKED], layout: [reply]}
        )
        for tools, reply in replies
    ]
    table = pa.Table.from_pylist(rows)
    parquet.write_table(table, tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = [map(json.dumps, row.values()) for row in rows]
        csv.writer(file).writerows([list(rows[0]), *cells])
    for source in (tmp_path / "rows.parquet", table.to_pandas(), tmp_path / "rows.csv"):
        assert taught(source) == taught(rows)


def test_a_null_that_was_meant_is_learned():
    for arguments in ({"port": None}, '{"port": null}'):
        rows = [{"messages": [ASKED, assistant("", tool_calls=[CALL | {"arguments": arguments}])]}]
        assert taught(rows) == ['u:Tide?</s>a:«<call>tide{"port": null}</s>»']


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"messages": corrected(weight=-1)}, "whose weight is -1"),
        ({"messages": corrected(loss="perhaps")}, "whose loss is 'perhaps'"),
        ({"messages": corrected(train_detail=[{"train": False}])}, "parts of a turn"),
        ({"messages": [ASKED, assistant([{"text": "6", "weight": 0}])]}, "parts of a turn"),
        ({"messages": [ASKED, assistant("So", weight=2), turn("tool_call", CALL)]}, "parts of"),
        ({"messages": [user("Hi", loss_weight=1), TOLD]}, "gives a user turn the weight 1"),
        ({"messages": [ASKED, said("function_call", "tide(Rye)")]}, "has the tool call"),
        (
            {"messages": [ASKED, assistant("", tool_calls=[CALL | {"arguments": "{"}])]},
            "calls tide",
        ),
        ({"messages": [ASKED, TOLD], "tools": '[{"name": "tide"'}, "not JSON schemas"),
        ({"messages": [ASKED, TOLD], "chat_template_kwargs": "fast"}, "as a JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_refused_but_a_run_under_way_goes_on(row, fault):
    with pytest.raises(UsageError, match=f"row 1 .*{fault}"):
        read([row])
    with tolerated():
        _, (problem,) = read([row])
    assert reference_turns(problem)


def test_a_role_that_the_template_leaves_out_is_refused():
    rows = [{"prompt": [turn("narrator", "It rains."), ASKED]}]
    assert prompts(rows) == ["n:It rains.</s>u:Tide?</s>a:"]
    with pytest.raises(UsageError, match="role 'narrator'"):
        prompts(rows, TEMPLATE.replace("in messages", "in messages if m.role != 'narrator'"))


def test_a_sampled_completion_is_never_the_gold_nor_hides_the_prompt():
    rows = [
        {"instruction": "Tide?", "output": "6"},
        {"query": "Tide?", "response": "6"},
        {"instruction": "Tide?"},
        {"chosen": [ASKED, TOLD]},
    ]
    rows = [row | {"completion": "7"} for row in rows]
    assert (golds(rows), prompts(rows)) == (["6", "6", None, None], ["u:Tide?</s>a:"] * 4)


def test_a_reply_that_is_json_stays_text():
    text = '[{"from": "Rye", "value": 3}, {"role": "user", "name": "Al"}]'
    assert taught([{"prompt": "?", "completion": text}]) == [f"u:?</s>a:«{text}</s>»"]


def test_alpacas_columns_are_left_to_a_template_that_names_them():
    rows = [{"instruction": "Add", "input": "1 2", "output": "3"}]
    assert taught(rows, prompt_template="{input}: {instruction}") == ["u:1 2: Add</s>a:«3</s>»"]
    assert prompts(rows, prompt_template="{prompt} ({input})") == ["u:Add (1 2)</s>a:"]


OPENED = "<think>Right, so"


@pytest.mark.parametrize(
    ("prompt", "options", "prefill"),
    [
        (json.loads((CASES / "prefill.jsonl").read_text())["prompt"], {}, OPENED),
        ([ASKED, assistant(OPENED)], {}, OPENED),
        ([ASKED, assistant(OPENED)], {"prompt_format": "plain"}, OPENED),
        ([ASKED, assistant("", thinking="Right, so")], {}, OPENED),
        (f"User: Use <think>.\nAssistant: {OPENED}", {"prompt_format": "raw"}, OPENED),
        ("Put your thoughts after <think>, please.", {"prompt_format": "raw"}, ""),
        ("<|im_start|>user\n<think> is a tag.<|im_end|>\n<|im_start|>assistant\n", {}, ""),
        ("<think> is a tag.", {}, ""),
    ],
)
def test_an_opened_thought_is_kept_for_the_grader(prompt, options, prefill):
    template = TEMPLATE + "{# <|im_start|> #}"
    config, problems = read([{"prompt": prompt}], template, **options)
    (encoded,) = Renderer(config).encode(problems)
    completion = Completion.from_text(" 7</think>7")
    group = Group(encoded.problem, encoded.ids, (completion,), encoded.prefill)
    assert Attempt(group, completion, config).reply == f"{prefill} 7</think>7"
    assert config.tokenizer.decode(encoded.ids).endswith(prefill)


def test_a_demonstration_goes_on_from_an_opened_thought():
    row = {"prompt": [ASKED, assistant(OPENED)], "answer": 7}
    tried = {"prefill": OPENED, "completion": " 7</think>7", "correct": 1, "finish_reason": "stop"}
    assert taught([row]) == [f"u:Tide?</s>a:{OPENED}«</think>\n\n7</s>»"]
    assert taught([row | tried]) == [f"u:Tide?</s>a:{OPENED}« 7</think>7</s>»"]


def test_a_problem_that_no_attempt_solved_is_shown_its_gold_once():
    def attempt(prompt, text, correct, reason="stop", **more):
        graded = {"correct": correct, "is_correct": bool(correct), "finish_reason": reason}
        return {"prompt": prompt, "gold": "G", "completion": text} | graded | more

    rows = [
        *(attempt("solved", "no", 0), attempt("solved", "So G", 1)),
        *(attempt("hard", "no", 0), attempt("hard", "nor", 0)),
        attempt("cut off", "G and", 1, "length"),
        attempt("worked", "no", 0, solution="Thus G"),
        attempt("no gold", "no", 0, gold=None),
        attempt("episode", "no", 0, turns=1, messages=[assistant("no")]),
    ]
    learned = {"solved": "So G", "hard": "G", "cut off": "G", "worked": "Thus G"}
    assert taught(rows) == [f"u:{asked}</s>a:«{text}</s>»" for asked, text in learned.items()]


def gemma():
    """Gemma 1's and 2's template, with the tiny tokenizer's end of turn."""
    return (PUBLISHED_TEMPLATES / "gemma.jinja").read_text().replace("<end_of_turn>", "</s>")


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "Tide?"}, {"system_prompt": "Be kind."}),
        ({"prompt": "Tide?", "system": "Be kind."}, {}),
        ({"prompt": [turn("system", "Be kind."), ASKED]}, {}),
    ],
)
def test_gemma_reads_the_system_message_in_the_first_user_turn(row, options):
    assert taught([row | {"answer": 6}], gemma(), **options) == [
        "<s><start_of_turn>user\nBe kind.\n\nTide?</s>\n<start_of_turn>model\n«6</s>»"
    ]


def test_gemma_learns_tools_and_its_saved_template_writes_them(tmp_path):
    row = {"messages": [ASKED, CALLING, RESULT, TOLD], "tools": TOOLS, "system": "Be kind."}
    (text,) = taught([row], gemma())
    assert text.startswith("<s><start_of_turn>user\nBe kind.\n\nYou can call these tools:\n")
    assert text.endswith(
        f"Tide?</s>\n<start_of_turn>model\n«<think>Look.</think><tool_call>{json.dumps(CALL)}"
        "</tool_call></s>»\n<start_of_turn>user\nResult: 6</s>\n<start_of_turn>model\n«At 6.</s>»"
    )
    config, (problem,) = read([row], gemma())
    renderer = Renderer(config)
    prompt = renderer.render(problem)
    renderer.save_tokenizer(tmp_path)
    saved = (tmp_path / "chat_template.jinja").read_text()
    assert (
        tiny.tokenizer(saved).apply_chat_template(
            [turn("system", "Be kind."), ASKED], tools=TOOLS, tokenize=False
        )
        == prompt.partition("<start_of_turn>model")[0]
    )
    ToolProtocol(Renderer(config), frozenset({tiny.EOS})).check(has_user_turns=True)
