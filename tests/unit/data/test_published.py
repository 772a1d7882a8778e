"""Data in the layouts that it is published in, and in amounts that do not fit in memory."""

import bz2
import gzip
import itertools
import json
import lzma
import random
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from groupwise import Config, UsageError
from groupwise.config.recipe import read_recipe
from groupwise.data import sources, store
from groupwise.data.splits import training_problems
from groupwise.rollout.prompting import conversation
from groupwise.types import Problem
from tests import ROOT
from tests.helpers.rows import load
from tests.helpers.scoring import totals

CASES = ROOT / "tests/data/cases"
PEARS = [{"role": "user", "content": "A crate holds 4 pears. How many are in 3 crates?"}]
PRIMES = {"question": "Which is a prime?", "choices": ["4", "6", "7", "9"]}


def asked(data, **options):
    config = Config(data=data, **options)
    return [conversation(each, config)[-1]["content"] for each in training_problems(config)[0]]


@pytest.mark.parametrize(
    "name", ["sharegpt.jsonl", "text-parts.jsonl", "reply-as-gold.jsonl", "nested-gold.parquet"]
)
def test_each_layout_gives_the_same_problem(name):
    assert load(CASES / name)[0] == (PEARS, "12")


def test_tool_history_keeps_its_calls():
    ((prompt, answer),) = load(CASES / "tool-history.jsonl")
    assert prompt[1]["tool_calls"][0]["function"]["name"] == "times"
    assert (prompt[2], answer) == ({"role": "tool", "content": "12"}, "12")


def test_a_video_is_refused_by_row(jsonl):
    path = jsonl("a.jsonl", [[{"role": "user", "content": [{"type": "video", "text": None}]}]] * 2)
    with pytest.raises(UsageError, match="line 1 has a part of the type 'video'"):
        load(path)


def test_dotted_names_reach_into_a_column_and_a_slip_is_offered_them(jsonl):
    path = jsonl("a.jsonl", [{"q": {"turns": ["2+2?"]}, "info": {"gold": 4}}])
    assert load(path, columns="prompt=q.turns.0,answer=info.gold") == [("2+2?", "4")]
    with pytest.raises(UsageError, match=r"Did you mean 'info\.gold'"):
        load(path, columns="answer=info.gld")


def zipped(data):
    with zipfile.ZipFile("packed", "w") as archive:
        archive.writestr("folder/rows.csv", data)
    return Path("packed").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        (".csv.gz", gzip.compress),
        (".csv.bz2", bz2.compress),
        (".csv.xz", lzma.compress),
        (".csv.zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
        (".zip", zipped),
    ],
)
def test_a_compressed_file_is_read_and_a_cut_one_refused(suffix, pack):
    path, packed = Path(f"rows{suffix}"), pack(b"prompt,answer\nAgent?,007\n")
    path.write_bytes(packed)
    assert load(path) == [("Agent?", "007")]
    path.write_bytes(packed[:-9])
    with pytest.raises(UsageError, match="Cannot read"):
        load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_blocks_may_end_anywhere(monkeypatch, encoding, suffix):
    monkeypatch.setattr("groupwise.data.files.BLOCK_BYTES", 37)
    rows = [(f"Caf\u00e9 {n}\nbill", str(n)) for n in range(40)]
    lines = [json.dumps({"prompt": p, "answer": a}, ensure_ascii=False) for p, a in rows]
    if suffix == "csv":
        lines = ["prompt,answer", *(f'"{p}",{a}' for p, a in rows)]
    Path(f"a.{suffix}").write_bytes("\r\n".join(lines).encode(encoding))
    assert load(f"a.{suffix}", data_encoding="cp1252") == rows


@pytest.mark.parametrize(
    "row",
    [
        PRIMES | {"answer": 2},
        PRIMES | {"answer": "C"},
        PRIMES | {"answer": "7"},
        PRIMES | {"choices": {"label": list("ABCD"), "text": list("4679")}, "answerKey": "C"},
        {"question": PRIMES["question"], "options": '["4", "6", "7", "9"]', "answer": "2"},
        {"question": PRIMES["question"], "A": 4, "B": 6, "C": 7, "D": 9, "answer": "C"},
        PRIMES | {"choices": np.array(PRIMES["choices"]), "answer": 2},
    ],
)
def test_choices_are_shown_and_the_right_one_counts_by_letter_or_text(row):
    assert asked([row]) == ["Which is a prime?\nA. 4\nB. 6\nC. 7\nD. 9"]
    replies = "C", "C. 7", "The answer is 7.", "B", "2", "B. 7"
    assert totals("accuracy", *replies, row=row) == [1, 1, 1, 0, 0, 0]


def test_choices_are_shown_once():
    listed = "Which is a prime? (A) 4 (B) 6 (C) 7 (D) 9"
    assert asked([PRIMES | {"question": listed}]) == [listed]
    assert asked([PRIMES], prompt_template="{choices}\n{prompt}")[0].count("C. 7") == 1


def test_class_labels_are_named_in_memory_and_in_parquet():
    import datasets

    features = {
        "prompt": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["bad", "ok"]),
    }
    columns = {"prompt": ["a", "b", "c"], "label": [1, 0, -1]}
    rows = datasets.Dataset.from_dict(columns, datasets.Features(features))
    rows.to_parquet("rows.parquet")
    for data in (rows, "rows.parquet"):
        problems, _ = training_problems(Config(data=data, columns="answer=label"))
        assert [each.answer for each in problems] == ["ok", "bad", None]
        assert [each.columns["label"] for each in problems] == [1, 0, -1]


def test_a_template_takes_any_column_but_leaves_latex_json_and_the_gold():
    row = {"question": "How {body}?", "body": "4 {prompt}", "a": 1, "answer": 12, "x": {"y": "z"}}
    template = r'{body}|{prompt}|{x.y}|\frac{a}{a}|{"a": 1}|{answer}'
    filled = r'4 {prompt}|How {body}?|z|\frac{a}{a}|{"a": 1}|{answer}'
    assert asked([row], prompt_template=template) == [filled]
    assert asked([{"text": "Hi"}], prompt_template="Label: {text}") == ["Label: Hi"]
    with pytest.raises(UsageError, match="names neither"):
        asked([{"text": "Hi"}], prompt_template="Label: {txet}")


def test_lost_backslashes_and_half_characters_are_named():
    with pytest.raises(UsageError, match=r"line 1 has a control character where \\times"):
        load(CASES / "single-backslash.jsonl")
    Path("a.yaml").write_text(r'prompt_template: "{prompt} Use \boxed{}."')
    with pytest.raises(UsageError, match=r"\\boxed seems to be meant"):
        read_recipe("a.yaml")
    with pytest.raises(UsageError, match="line 2 has half of a character"):
        load(CASES / "surrogate.jsonl")


def test_only_a_last_row_is_the_totals(caplog):
    Path("a.csv").write_text("prompt,answer\nTotal,1\n2+2?,4\nTotal,5\n")
    assert load("a.csv") == [("Total", "1"), ("2+2?", "4")]
    assert "line 4 holds the table's totals" in caplog.text


def test_an_endless_generator_is_refused(monkeypatch):
    monkeypatch.setattr(sources, "MOST_STREAMED", 50)
    with pytest.raises(UsageError, match="may have no end"):
        training_problems(Config(data=(f"{n}?" for n in itertools.count())))
    assert len(training_problems(Config(data=(f"{n}?" for n in range(50))))[0]) == 50


def test_stored_problems_behave_as_a_list(monkeypatch):
    monkeypatch.setattr(store, "IN_MEMORY", 1)
    listed = [Problem(f"{n}?", str(n), columns={"n": [n]}) for n in range(300)]
    listed[200] = Problem("odd", columns={"check": lambda: None})
    stored, keep = store.Store(listed), random.Random(0).choices([True, False], k=300)
    assert (list(stored), stored[-1], stored[60:70]) == (listed, listed[-1], listed[60:70])
    some, wanted = store.select(stored, keep), list(itertools.compress(listed, keep))
    assert list(some) == [some[i] for i in range(len(some))] == wanted


@pytest.mark.parametrize("role", ["gpt", "model", "Assistant"])
def test_the_reply_is_never_shown_however_it_is_stored(role):
    turns = [*PEARS, {"role": role, "content": "12"}]
    for stored in (turns, json.dumps(turns)):
        (problem,), _ = training_problems(Config(data=[{"messages": stored}]))
        assert (problem.prompt, problem.answer) == (PEARS, "12")


def test_a_folders_splits_may_be_compressed():
    Path("rows").mkdir()
    Path("rows/train.csv").write_text("prompt,answer\na,1\n")
    Path("rows/test.csv.gz").write_bytes(gzip.compress(b"prompt,answer\nb,007\n"))
    assert training_problems(Config(data="rows"))[1][0].answer == "007"
