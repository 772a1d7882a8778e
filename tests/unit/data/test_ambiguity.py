"""Data that could be read in two ways is read rightly where it shows how, and else is refused."""

import json
import pickle
import re
from pathlib import Path

import pandas as pd
import pytest
import yaml

from groupwise import Config, UsageError
from groupwise.data.ambiguity import tolerated
from groupwise.data.problems import ProblemReader
from groupwise.data.sources import open_source
from groupwise.rollout.prompting import conversation
from groupwise.rollout.unseen import check_unseen
from tests import ROOT

CASES = ROOT / "tests/data/cases"
THINGS = ["apple", "brick", "chair"]


def read(data, **options):
    config = Config(**options)
    source = str(data) if isinstance(data, Path) else data
    (rows,) = open_source(source, config).values()
    return ProblemReader(config).problems(rows())


def golds(data, **options):
    return [problem.answer for problem in read(data, **options)]


def file(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def choosing(*answers, choices=THINGS):
    return [{"question": "Which?", "choices": choices, "answer": answer} for answer in answers]


def column(*answers, separator=";"):
    lines = [f"prompt{separator}answer", *(f'Q{separator}"{answer}"' for answer in answers)]
    return file("a.csv", "\n".join(lines))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("one-based.jsonl", ["A", "C"]),
        ("decimal-comma.csv", ["2.5", "1.125"]),
        ("last-row-sum.csv", ["Produkt", "Summe"]),
        ("blank-answer.jsonl", ["15"]),
        ("column-wise.json", ["7", "9"]),
        ("column-wise-pandas.json", ["7", "9"]),
    ],
)
def test_a_file_that_shows_its_meaning_is_read_with_no_warning_and_converts(
    name, wanted, cli, caplog
):
    assert golds(CASES / name) == wanted
    assert not caplog.text
    assert cli("data", "convert", CASES / name, "--output", "copy.jsonl").status == 0
    assert golds("copy.jsonl") == wanted


@pytest.mark.parametrize(
    ("rows", "letters"),
    [
        (choosing(1, 2, 0), "BCA"),
        (choosing(1, 2, 3), "ABC"),
        (choosing("2", "3", "1"), "BCA"),
        (choosing(2.0, 3.0), "BC"),
        (choosing("2.0", "C", "apple", "3.0"), "BCAC"),
        (choosing("2", "0", choices=["2", "5", "9"]), "CA"),  # "2" is a choice only by accident.
        (choosing("2", "1", choices=["2", "1", "9"]), "AB"),
        (choosing(2, 9, choices=[2, 5, 9]), "AC"),
        (choosing(1, 2, choices={"label": ["1", "2", "3"], "text": THINGS}), "12"),
        (choosing("b", "(C)", "A. apple", "Brick", "So.\n#### C"), "BCABC"),
    ],
)
def test_one_rule_reads_all_of_a_files_numbered_choices(rows, letters):
    problems = read(rows)
    assert "".join(problem.answer for problem in problems) == letters
    columns = pickle.loads(pickle.dumps([problem.columns for problem in problems]))
    assert columns == rows  # Rewards get what was written.
    assert ProblemReader().problem(columns[0], "By itself").answer == letters[0]


def test_numbered_choices_in_a_table_and_under_another_name():
    text = "Frage,options,Antwort\n" + "".join(f'Q,"{THINGS}",{n}\n' for n in (1, 3))
    assert golds(file("a.csv", text), columns="prompt=Frage,answer=Antwort") == ["A", "C"]


def test_a_lone_number_counts_from_0_and_says_so(caplog):
    assert golds(choosing(1, "C")) == ["B", "C"]
    assert "It is taken to count from 0" in caplog.text


def test_answers_that_need_no_letter_stay_as_they_are():
    assert golds(choosing("A, C", ["A", "B"], "AC", "")) == ["A, C", "A, B", "AC", None]
    numbered = {"question": "1. apple 2. brick 3. chair", "choices": THINGS, "answer": "2"}
    assert golds([numbered]) == ["2"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (choosing(1, 2), "row 1: the answer 1 may be choice B as a count from 0 or choice A as"),
        (choosing(0, 1, 3), "row 3: the answer 3 names no choice as a count from 0"),
        (choosing(3, 0), "row 2: the answer 0 names no choice as a count from 1"),
        (choosing("A", "pear"), "row 2: the answer 'pear' is none of the choices A, B, C"),
        (choosing(0, 7), "row 2: the answer 7 is none of the choices"),
    ],
)
def test_a_choice_in_doubt_is_refused(rows, message):
    with pytest.raises(UsageError, match=message):
        read(rows)


@pytest.mark.parametrize(
    ("written", "separator", "meant"),
    [
        (["1,125", "7", "-0,125"], ";", ["1.125", "7", "-0.125"]),
        (["1.234,5", "1.234", "1 234,56", "x"], ";", ["1234.5", "1234", "1234.56", "x"]),
        (["12,5 %", "3,50 €", "1,250 kg"], ";", ["12.5 %", "3.50 €", "1.250 kg"]),
        (["1,125", "0.5"], ";", None),
        (["1.125", "7"], ";", None),
        (["1,125", "7"], ",", None),
        (["2,5", "0.5"], "\t", None),
    ],
)
def test_a_comma_is_decimal_where_the_column_shows_it(written, separator, meant):
    problems = read(column(*written, separator=separator))
    assert [problem.answer for problem in problems] == (meant or written)
    assert [problem.columns["answer"] for problem in problems] == written


def test_a_reply_may_have_the_decimal_comma_unless_that_reads_as_thousands(cli):
    rows = ["2,5;2,5", "2,5;2.5", "1,125;1.125", "1,125;1125"]
    name = file("a.csv", "\n".join(["Antwort;completion", *rows]))
    lines = cli("score", name, "--json", "--columns", "answer=Antwort").out.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("written", "separator"), [(["1,125", "7"], ";"), (["2,5", "0.5"], ";"), (["2,5"], "\t")]
)
def test_a_comma_in_doubt_is_refused(written, separator):
    with pytest.raises(UsageError, match=f"line 2: the answer {written[0]} .*with a point"):
        read(column(*written, separator=separator))


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("prompt,answer\na,1\nb,2.5\nTotal,3.5\nChecked by Ida\n", 2),
        ("prompt;answer\na;1,5\nb;1.000,25\nSumme;1.001,75\n", 2),
        ("prompt,answer\na,1\nb,2\nSubtotal,3\nc,4\nd,5\nSubtotal,9\nGrand total,12\n", 4),
        ("prompt,answer,points\na,x,1\nb,y,2\nTotal,,3\n", 2),
        ("prompt,answer\nproduct,7\nquotient,8\nsum,3\n", 3),
        ("prompt,answer,id\nhalf,halb,1\nall,alle,2\ntotal,gesamt,3\n", 3),
        ("prompt,answer\nsubtotal,Zwischensumme\ntax,Steuer\n", 2),
        ("prompt\nproduct\nsum\n", 2),
        ("prompt,answer\nWhat is 1 + 1?,2\nWho is it?,Ida\nTotal,99\n", 2),
    ],
    ids=range(9),
)
def test_totals_are_left_out_and_a_problem_that_starts_like_them_is_kept(text, kept):
    assert len([p for p in read(file("a.csv", text)) if p.prompt != "Checked by Ida"]) == kept


def test_a_total_that_does_not_add_up_is_pointed_out(caplog):
    assert golds(file("a.csv", "prompt,answer\na,1\nb,2\nTotal,9\n")) == ["1", "2", "9"]
    assert "line 4 starts with 'Total', but is not the sum" in caplog.text


@pytest.mark.parametrize(
    ("row", "command"),
    [
        (json.loads((CASES / "lost-backslash.jsonl").read_text()), "frac"),
        ({"prompt": [{"role": "user", "content": "Is 1 \neq 2?"}]}, "neq"),
        ({"prompt": "?", "answer": ["1", "\beta_1"]}, "beta"),
        ({"prompt": "?", "answer": "5", "solution": "So \boxed{5}."}, "boxed"),
        ({"prompt": "5 \text{cm}?"}, "text"),
        ({"prompt": "What is 2\times3?"}, "times"),
    ],
)
def test_a_lost_backslash_is_refused_with_its_row(row, command):
    with pytest.raises(UsageError, match=rf"row 2 has a control character where \\{command} "):
        read(["Fine?", row])


def test_a_stray_lost_backslash_among_sound_rows_is_put_back(caplog):
    damaged = {"prompt": [{"role": "user", "content": "2 \times 3\nover 12?"}], "answer": "\frac12"}
    first, *_ = read([damaged, *["Fine?"] * 19])
    assert (first.prompt[0]["content"], first.answer) == ("2 \\times 3\nover 12?", r"\frac12")
    assert "put back in 1 of 20 rows" in caplog.text


@pytest.mark.parametrize(
    "text", ["End.\fthe next page", "if x {\n\text := 1\n}", "a\neq = 1", "Give\tan apple"]
)
def test_a_page_break_a_tab_or_a_new_line_before_a_word_is_no_lost_backslash(text):
    assert read([text])[0].prompt == text


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "?", "answer": " ", "final_answer": 15},
        {"prompt": "?", "answer": float("nan"), "solution": "So.\n#### 15"},
        {"prompt": "?", "answer": "", "reward_model": {"ground_truth": "15"}},
        {"prompt": "", "question": "?", "answer": "15"},
        {
            "messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "15"}],
            "answer": "",
        },
    ],
)
def test_a_blank_gives_way_to_the_next_column(row):
    (problem,) = read([row])
    assert (problem.messages[0]["content"], problem.answer) == ("?", "15")


def test_a_blank_in_the_column_that_was_named_gives_way_to_none():
    assert golds([{"prompt": "?", "mine": "", "gold": "15"}], columns="answer=mine") == [None]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_json_as_pandas_writes_it(orient):
    frame = pd.DataFrame({"Frage": ["a", "b"], "answer": ["007", "9"]}, index=[10, 2])
    frame.to_json("a.json", orient=orient, indent=2)
    problems = read("a.json", columns="prompt=Frage")
    assert [(p.prompt, p.answer) for p in problems] == [("a", "007"), ("b", "9")]


def test_columns_of_conversations_and_a_single_conversation():
    chat = [{"role": "user", "content": "?"}]
    assert golds(file("a.json", json.dumps({"prompt": [chat] * 2, "answer": [1, 2]}))) == ["1", "2"]
    assert golds(file("a.json", json.dumps({"prompt": chat * 2, "answer": [1, 2]}))) == ["1, 2"]


def test_columns_and_frames_in_python():
    columns = {"prompt": ["a", "b"], "answer": [1, 2]}
    assert golds(columns) == golds({"train": pd.DataFrame(columns)}) == ["1", "2"]
    with pytest.raises(UsageError, match="prompt has 2, answer has 1"):
        read(columns | {"answer": [1]})


def shown(data, **options):
    """Returns what the model reads of each row, if the data is not refused."""
    problems, config = read(data, **options), Config(**options)
    check_unseen(problems, config)
    return [conversation(problem, config)[-1]["content"] for problem in problems]


@pytest.mark.parametrize(
    ("data", "template", "texts"),
    [
        (CASES / "unseen-columns.jsonl", None, ["Ida is 31.", "Win a prize now!"]),
        (CASES / "context.jsonl", '{prompt} Say "\\boxed{}".', ["A crate holds"]),
        ([{"prompt": "Spam?", "Text": "Win!"}], None, ["Win!"]),
        ([{"prompt": "Who?", "documents": ["Ida did.", "Ben"]}], None, ["Ida did."]),
        (
            [{"prompt": "Add.", "input": "3 4"}, *[{"prompt": "Hi", "input": ""}] * 999],
            None,
            ["3 4"],
        ),
    ],
)
def test_an_unseen_column_is_refused_with_two_remedies_that_work(data, template, texts, caplog):
    with pytest.raises(UsageError, match="would never see") as refusal:
        shown(data, prompt_template=template)
    showing, hiding = re.search(r"Set (.*)\. Or.* add (.*) to", str(refusal.value)).groups()
    for text, prompt in zip(texts, shown(data, **yaml.safe_load(showing)), strict=False):
        assert text in prompt
        assert not re.search(r"\{\w", prompt)
    assert texts[0] not in shown(data, prompt_template=template, columns=hiding)[0]
    assert not caplog.text


def test_a_column_with_another_use_is_not_refused(caplog):
    assert shown([{"prompt": "Hi", "text": "Hallo"}], columns="answer=text") == ["Hi"]
    assert shown([{"prompt": "Hi", "text": "User: Hi\nAssistant: Hallo"}]) == ["Hi"]
    assert not caplog.text
    assert shown([{"prompt": "Hi", "facts": "For the reward."}], rewards="mine.py:check") == ["Hi"]
    assert "would never see the column 'facts'" in caplog.text


def test_a_template_that_drops_the_historys_tool_calls_is_refused():
    problems = read(CASES / "tool-history.jsonl")
    check_unseen(problems, Config(), lambda problem: str(problem.messages))
    with pytest.raises(UsageError, match="leaves out the messages' tool_calls"):
        check_unseen(problems, Config(), lambda p: str([m["content"] for m in p.messages]))


def test_a_misspelt_field_is_refused_and_any_other_stays(caplog):
    rows = [{"prompt": "?", "context": "Seven."}]
    with pytest.raises(UsageError, match=r"no column 'contxt'.*Write \{context\}"):
        read(rows, prompt_template="{contxt} {prompt}")
    assert shown(rows, prompt_template="{context} {prompt} Say {label}") == ["Seven. ? Say {label}"]
    assert "reads {label} as it stands" in caplog.text


def test_a_run_under_way_may_go_on_with_what_a_new_one_refuses(caplog):
    with tolerated():
        assert golds(choosing(1, 2, "pear", "plum")) == ["B", "C", "pear", "plum"]
        assert golds(column("1,125")) == ["1,125"]
    assert caplog.text.count("goes on with the data that it began with") == 3
    with pytest.raises(UsageError):
        read(choosing(1, 2))
