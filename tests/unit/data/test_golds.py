"""Golds that are not mathematics, and lists of answers. The cases are model-labelled."""

import json

import numpy as np
import pytest

from groupwise import Config
from groupwise.data.ambiguity import tolerated
from groupwise.errors import UsageError
from groupwise.eval.metrics import all_metrics
from groupwise.tasks.registry import load_grader
from tests import ROOT
from tests.helpers.rows import read, to_problem
from tests.helpers.scoring import score, totals

CASES = ROOT / "tests/data/cases"
CITIES = ["Mumbai", "Bombay"]
CITY = "Which city is India's largest?"


def shown(row, rewards="accuracy"):
    (turn,) = load_grader(Config(rewards=rewards)).demonstrate(to_problem(row, "row"))
    return turn["content"]


def build(*rows, rewards="accuracy", **options):
    grader = load_grader(Config(rewards=rewards, **options))
    return grader.build_prompts([to_problem(row, "row") for row in rows])


@pytest.mark.parametrize(
    "row",
    [
        *read(CASES / "not-maths.jsonl"),
        {"prompt": "Hide all but the end of 4111 2222 3333.", "answer": "#### #### 3333"},
        {"prompt": "My PIN is 12 and my card 9876. Hide the PIN.", "answer": "PIN ####, card 9876"},
        {"prompt": "Shorten 1234 5678 for a receipt.", "answer": "#### 5678"},
        {"prompt": "Make Setup a fourth-level heading.", "answer": "#### Setup"},
        {"prompt": "Write the notes.", "answer": "#### 2024\nWe moved.\n#### Plans\nNone."},
        {"prompt": "Write the script.", "answer": "import os\n#### main\nrun()\n#### end"},
        {"prompt": "Translate: Die Antwort ist 42.", "answer": "The answer is 42."},
        {
            "prompt": "Please translate: Wer? Die Antwort ist nein.",
            "answer": "Who? The answer is no.",
        },
        {"prompt": "Can I get a refund?", "answer": "Sorry, the answer is no."},
        {"prompt": "Print it, in C++.", "solution": "cout << (a == b) << (c >> 1);"},
    ],
)
def test_text_that_is_not_maths_stays_whole(row):
    text = row.get("answer") or row["solution"]
    assert to_problem(row, "row").answer == shown(row) == text
    assert shown(row, "accuracy,format") == f"<answer>{text}</answer>"
    for reward in ("accuracy", "exact_match"):
        assert totals(reward, text, text.split()[-1].rstrip("."), row=row) == [1, 0]


@pytest.mark.parametrize(
    "working", ["ok = (x << 1) == (y >> 1);", "cat <<EOF\nA=1\nEOF >> log", "Il dit <<a = b>>."]
)
def test_a_demonstration_loses_only_calculator_notes(working):
    assert shown({"prompt": "?", "answer": "ok", "solution": working}) == working
    row = {"prompt": "?", "answer": "#### Sum\n2 * 1.5 = <<2*1.5=3>>3\n#### 3"}
    assert shown(row, "format") == "<think>#### Sum\n2 * 1.5 = 3</think>\n<answer>3</answer>"


@pytest.mark.parametrize(
    ("prompt", "field", "result"),
    [
        ("What is 5 * 1?", "#### 5", "5"),
        ("Double 4.", "The answer is 8.", "8"),
        ("Translate the point 3 by 4.", "3 + 4 = 7 #### 7", "7"),
        ("Double 4.", "Twice 4 is 8\n#### 8\nThe answer is: 8", "8"),
        ("Review: a fine film", "It praises the film.\n#### positive", "positive"),
        ("Do whales have gills?", "They breathe air. So the answer is no.", "no"),
        ("What is the capital of France?", "The answer is Paris.", "Paris"),
    ],
)
def test_a_marked_result_is_still_right_alone(prompt, field, result):
    assert totals("accuracy", result, "9", row={"prompt": prompt, "answer": field}) == [1, 0]


@pytest.mark.parametrize("reward", ["accuracy", "exact_match"])
@pytest.mark.parametrize("name", ["several-answers", "search-target"])
def test_score_pays_any_acceptable_answer(cli, name, reward):
    path = CASES / f"{name}.jsonl"
    lines = cli("score", str(path), "--json", "--rewards", reward).out.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [r["right_reward"] for r in read(path)]


@pytest.mark.parametrize(
    "columns",
    [
        {"accepted_answers": CITIES},
        {"golden_answers": np.array(CITIES)},
        {"Accepted answers": json.dumps(CITIES)},
        {"answer": "Mumbai", "answer_aliases": ["Bombay"]},
        {"answers": {"text": [*CITIES, "Mumbai"], "answer_start": [0, 9, 0]}},
        {"answer": {"value": "Mumbai", "aliases": CITIES[::-1], "type": "WikipediaEntity"}},
        {"reward_model": {"ground_truth": {"target": np.array(CITIES)}}},
    ],
)
def test_any_one_acceptable_answer_is_right_and_the_first_is_taught(columns):
    row = {"question": CITY} | columns
    assert build(row)[0].accepted == tuple(CITIES)
    for reward in ("accuracy", "exact_match"):
        replies = (*CITIES, "Delhi", "Bombay or Delhi", json.dumps(CITIES))
        assert totals(reward, *replies, row=row) == [1, 1, 0, 0, 0]
        assert shown(row, reward) == "Mumbai"


def test_each_acceptable_answer_is_read_in_its_own_way():
    row = {"prompt": "?", "accepted_answers": ["a dozen", 12, "B"]}
    scores = score("accuracy", "Answer: a dozen", "She has 12 eggs.", "(B)", "13", row=row)
    assert [each.correct for each in scores] == [1, 1, 1, 0]
    assert [each.answer for each in scores[:2]] == ["a dozen", "12"]
    row = {"prompt": "?", "accepted_answers": [{"a": 1}, {"a": 2}]}
    assert totals("json_match", '{"a": 2}', '{"a": 3}', row=row) == [1, 0]
    assert shown(row, "json_match") == '{"a": 1}'


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Solve x^2 = 4.", [2, -2]),
        ("Solve it.", ["\\sqrt{2}", "2pi"]),
        ("List the flag's colours.", ["red", "white"]),
        ("Name the primary colours.", ["red", "yellow", "blue"]),
        ("What are the inner planets?", ["Mercury", "Venus"]),
        ("Which two cities did she see?", ["York", "New York"]),
        ("What did he buy? Reply in JSON.", ["apple", "apple pie"]),
    ],
)
def test_a_list_is_still_the_parts_of_one_answer(prompt, answer):
    row = {"prompt": prompt, "answer": answer}
    build(row)
    replies = (", ".join(map(str, answer)), json.dumps(answer), *map(str, answer))
    assert totals("accuracy", *replies, row=row) == [1, 1] + [0] * len(answer)
    assert shown(row) == json.dumps(answer)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CITY, "answer": CITIES},
        {"prompt": "who built the first aeroplane", "Gold": ["Orville Wright", "Wilbur Wright"]},
        {"prompt": "Great screen, poor battery.", "answer": ["screen", "battery"]},
        {"prompt": "When did it end?", "answers": ["1918", "1919"]},
    ],
)
def test_a_list_that_may_mean_either_is_refused_only_where_that_matters(row):
    column = list(row)[1]
    with pytest.raises(UsageError, match=f"accepted_answers={column}.*answer_parts={column}"):
        build(row)
    build(row, rewards="json_match")
    build(row, rewards="finished")
    build(row, system_prompt="Reply with a comma-separated list.")
    build(row, row | {column: []})
    with tolerated():
        assert build(row)[0].answer == ", ".join(row[column])


def test_short_forms_are_not_taken_for_alternatives_among_lists_of_parts():
    row = {"prompt": "Where did she go?", "answer": ["New York City", "NYC", "New York"]}
    assert len(build(row)[0].accepted) == 3
    with pytest.raises(UsageError, match="any one of these"):
        build(row, row | {"answer": []})


@pytest.mark.parametrize(
    ("name", "rewards"), [("accepted_answers", [1, 0]), ("answer_parts", [0, 1])]
)
def test_the_remedy_works(cli, tmp_path, name, rewards):
    rows = [
        {"prompt": CITY, "answer": CITIES, "completion": c} for c in ("Bombay", "Mumbai, Bombay")
    ]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    assert f"--columns {name}=answer" in " ".join(cli("score", str(path)).err.split())
    lines = cli("score", str(path), "--json", "--columns", f"{name}=answer").out.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == rewards


def test_votes_and_label_tables_count_any_acceptable_answer_as_right():
    replies = {"Mumbai": ["Bombay", "Bombay", "Chennai"], "Chennai": ["Madras", "Mumbai", "Mumbai"]}
    rows = []
    for index, names in enumerate([CITIES, ["Chennai", "Madras"]] * 2):
        row = {"prompt": "?", "accepted_answers": names}
        for reply, got in zip(
            replies[names[0]], score("accuracy", *replies[names[0]], row=row), strict=True
        ):
            grades = {"gold": names[0], "extracted": got.answer, "correct": got.correct}
            rest = {"reward": got.reward, "rewards": got.rewards, "components": {}, "tokens": 1}
            flags = dict.fromkeys(("failure", "finish_reason")) | {"timed_out": 0, "well_formed": 0}
            rows.append({"problem_index": index, "completion": reply} | grades | rest | flags)
    metrics = all_metrics(rows, load_grader(Config()), "accuracy", {})
    assert metrics["majority"]["mean"] == 0.5
    by_label = {label: part["accuracy"] for label, part in metrics["by_label"].items()}
    assert by_label == {"Mumbai": 2 / 3, "Chennai": 1 / 3}


def test_a_gold_is_unmatchable_only_if_no_reply_can_give_it():
    rows = [*read(CASES / "unmatchable.jsonl"), *read(CASES / "empty-lists.jsonl")]
    rows.append({"prompt": "?", "accepted_answers": ["<think> tag", "think"]})
    for reward in ("accuracy", "exact_match"):
        assert load_grader(Config(rewards=reward)).unmatchable(build(*rows)) == {"<think>"}


@pytest.mark.parametrize(
    ("gold", "replies", "shown"),
    [(True, ["true", "false"], "true"), ("no", ["Yes", "No"], "No"), (1.0, ["0.5", "1.0"], "1.0")],
)
def test_a_warm_up_spells_a_gold_as_the_allowed_replies_do(gold, replies, shown):
    grader = load_grader(Config(response_format=replies))
    (turn,) = grader.demonstrate(to_problem({"prompt": "?", "answer": gold}, "row"))
    assert turn["content"] == shown


def test_labels_that_differ_only_in_case_need_exact_match():
    labels = ["Ms", "MS", "ms"]
    rows = [to_problem({"prompt": "?", "answer": label}, "row") for label in labels]
    with pytest.raises(UsageError, match=r"'Ms' and 'MS'.*exact_match"):
        load_grader(Config(response_format=labels)).check_format(rows)
    load_grader(Config(response_format=labels)).check_format(rows[:1])
    load_grader(Config(response_format=labels, rewards="exact_match")).check_format(rows)
