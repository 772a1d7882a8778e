"""Other tools' rewards and evaluation figures, against cases that were worked out by hand."""

import json
import sys
from pathlib import Path

import pytest

from groupwise.rewards import maxtext, r1
from tests.helpers.scoring import score, totals


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\none\ntwo\n</think>\n<answer>\n4\n</answer>", [2, 0.5, 0.5, 0.5, 0.5]),
        ("<think>a</think><answer>4.0</answer>", [2, 0, 0.5, 0.5, 0.5]),
        ("So <think>a</think><answer>-5</answer> and so on", [0, 0.5, 0, 0.5, 0.49]),
        ("<think> </think><answer>4</answer>", [2, 0.5, 0, 0, 0.5]),
        ("<answer>4</answer>" + "!" * 300, [2, 0.5, 0, 0, 0]),
        ("<think>a</think><answer>4</answer><answer>5</answer>", [0, 0, 0, 0.5, 0.232]),
        ("<think><answer>4</answer></think>", [0, 0, 0, 0, 0.492]),
        ("<think>a</think> It is \\boxed{4}.", [0, 0, 0, 0, 0.25]),
        ("<think>a</think><answer>4", [0, 0, 0, 0, 0.375]),
        ("4", [0, 0, 0, 0, 0]),
    ],
)
def test_the_r1_rewards(text, expected):
    (result,) = score(list(r1.REWARDS), text)
    assert list(result.rewards.values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "closeness", "number"),
    [
        ("1,000", 3, 1.5),
        ("1100", 0.5, 0),
        ("899", 0.25, 0),
        ("1200", 0.25, 0),
        ("1201", -1, 0),
        ("-1000", -1, 0),
        ("1000 or 7", -1, 1.5),
        ("many", -1, 0),
    ],
)
def test_maxtexts_rewards(answer, closeness, number):
    texts = f"<reasoning>7</reasoning>\n<answer>{answer}</answer>", f"<reasoning>{answer}"
    row = {"prompt": "?", "answer": 1000}
    whole, bare = score(list(maxtext.REWARDS), *texts, row=row, reasoning_tag="reasoning")
    assert list(whole.rewards.values()) == [3, 2, closeness, number]
    assert list(bare.rewards.values()) == [0, -1, -1, 0]


def test_a_row_without_an_answer_is_not_judged_on_it():
    names = ["r1_accuracy_reward_func", "maxtext_answer", "maxtext_number"]
    assert totals(names, "<answer>4</answer>", row={"prompt": "?"}) == [None]


def test_a_registered_reward_is_called_as_mlx_lm_lora_calls_it():
    module = "mlx_lm_lora.trainer.grpo_reward_functions"
    Path("theirs.py").write_text(
        f"from {module} import register_reward_function\n"
        "@register_reward_function()\n"
        "def registered(**given):\n"
        "    return [given == dict(prompts=['?'], completions=['x'], answer=['4'], types=['t'])]\n"
        "def plain(prompts, completions, answer, types):\n"
        "    return [types == ['t']]\n"
    )
    row = {"prompt": "?", "answer": 4, "type": "t"}
    assert totals("theirs.py:registered,theirs.py:plain", "x", row=row) == [2]
    assert module not in sys.modules


def test_figures_over_several_passes_and_where_form_is_shown(cli, jsonl, serve):
    replies = {
        "A": ["100", "<think>a</think><answer>1</answer>"],
        "B": ["91", "89"],
        "C": ["1", "1"],
    }
    url, _ = serve(lambda body: replies[body["text"]].pop())
    rows = jsonl("rows.jsonl", [{"prompt": prompt, "answer": 100} for prompt in replies])
    found = json.loads(cli("eval", "--url", url, "--data", rows, "--samples", 2, "--json").out)
    names = ("accuracy", "partial_accuracy", "format_accuracy")
    assert [found[name] for name in names] == pytest.approx([1 / 6, 2 / 6, 1 / 6])
    assert [found["any_attempt"][name] for name in names] == pytest.approx([1 / 3, 2 / 3, 1 / 3])

    flags = ["eval", "--url", serve(lambda _: "1")[0], "--data", rows]
    asking = [], ["rewards=format"], ["system_prompt=End with <answer>."]
    assert ["well formed" in cli(*flags, *more).out for more in asking] == [False, True, True]
