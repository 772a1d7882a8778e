"""Golds that are labels, dates, codes or JSON."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import ROOT
from tests.helpers.scoring import score, totals

CASES = [
    json.loads(line)
    for line in (ROOT / "tests/data/cases/text-golds.jsonl").read_bytes().splitlines()
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.text("ab 1", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("xyz"), inner, max_size=3),
)


def mark(reward, reply, gold):
    return totals(reward, reply, row={"prompt": "?", "answer": gold})[0]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["completion"])
def test_a_copy_is_right_and_text_is_not_arithmetic(case):
    assert mark("accuracy", case["completion"], case["answer"]) == case["right_reward"]
    tagged = f"<think>Hm, 3.</think><answer>{case['answer']}</answer>"
    assert mark("accuracy", tagged, case["answer"]) == 1


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        ("**Not Spam**.", "not spam", 1),
        ("The answer is not spam.", "not spam", 1),
        ("Label: card_arrival", "card_arrival", 1),
        (r"So \boxed{\text{very negative}}", "very negative", 1),
        ("It is due on 2024-03-05.", "2024-03-05", 1),
        ('Here:\n```json\n{"a": 1.0}\n```', {"a": 1}, 1),
        ("4:30 pm", "4:30 P.M.", 1),
        ("not spam", "spam", 0),
        ("spam", "not spam", 0),
        ("billing or shipping", "billing", 0),
        ("Answer: billing\nAnswer: login", "billing", 0),
        ("2024-03-05 or 2024-05-03", "2024-03-05", 0),
        ("<answer>05/03/2024</answer>", "10/06/2024", 0),
        ("<answer>42</answer>", "0042", 0),
        ("<answer>5:15</answer>", "10:30", 0),
        ("<answer>tac</answer>", "cat", 0),
        ("<answer>KU</answer>", "UK", 0),
        ("12", "12 Baker Street", 0),
        ('{"a": true}', '{"a": 1}', 0),
        ('{"a": 2, "a": 1}', '{"a": 1}', 0),
        ("select name from t where a = 1", "SELECT name FROM t WHERE a = 1", 1),
        ("SELECT age FROM t WHERE b = 1", "SELECT name FROM t WHERE a = 1", 0),
        ("12 April", "12 March", 0),
        ("5th Street", "5th Avenue", 0),
        ("It is 500 g.", "500 mg", 0),
        ("100 EUR", "100 USD", 0),
        ("It is 500 milligrams.", "500 mg", 1),
        ("<answer>06/4048</answer>", "03/2024", 0),
        ("ne", "en", 0),
        ('["a", "b"]', ["a", "b"], 1),
        ('["a", "c"]', ["a", "b"], 0),
        (r"\boxed{\frac{nRT}{V}}", "nRT/V", 1),
        (r"\boxed{\mathrm{even}}", "even", 1),
        (r"\boxed{2 AB}", "2AB", 1),
        (r"\boxed{2 : 20}", "2:20", 1),
        ("12", "12 apples", 1),
        (r"\boxed{yx}", "xy", 1),
    ],
)
def test_replies_as_models_write_them(reply, gold, right):
    assert mark("accuracy", reply, gold) == right


@given(st.text(st.characters(codec="utf-8", exclude_characters="<#\\$"), max_size=20))
def test_a_copy_of_any_gold_is_right(gold):
    if any(map(str.isalnum, gold)):
        assert mark("accuracy", gold, gold) == mark("exact_match", gold, gold) == 1


def test_exact_match_forgives_nothing_but_outer_space():
    replies = " Paris\n", "<think>x</think><answer>Paris</answer>", "paris", "Paris.", "It is Paris"
    assert [mark("exact_match", reply, "Paris") for reply in replies] == [1, 1, 0, 0, 0]
    assert mark("exact_match", "0.5", "1/2") == 0
    assert mark("exact_match", '{"a": ["b"]}', {"a": ["b"]}) == 1


def test_json_match_pays_by_the_field_and_only_all_of_them_is_right():
    row = {"prompt": "?", "answer": {"a": 1, "b": ["x", "y"], "c": None}}
    replies = [
        '```json\n{"c": null, "b": ["x", "y"], "a": 1}\n```',
        '{"a": 1, "b": ["x", "z"], "c": null}',
        '{"a": 1, "b": ["x", "y"], "c": null, "d": 0}',
        '{"a": "1"}',
        'Sure! {"a": 1, "b": ["x", "y"], "c": null}',
        "[" * 5000,
    ]
    found = score("json_match", *replies, row=row)
    assert [each.reward for each in found] == [1, 3 / 4, 4 / 5, 0, 0, 0]
    assert [each.correct for each in found] == [1, 0, 0, 0, 0, 0]


@given(st.lists(VALUES, max_size=3), VALUES)
def test_json_match_is_one_just_for_the_same_value(gold, other):
    assert mark("json_match", json.dumps(gold, indent=1, sort_keys=True), gold) == 1
    is_same = json.dumps(other, sort_keys=True) == json.dumps(gold, sort_keys=True)
    assert (mark("json_match", json.dumps(other), gold) == 1) == is_same
