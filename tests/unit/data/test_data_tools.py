"""`groupwise data prepare`, `filter`, `split`, `merge` and `convert`."""

from collections import Counter
from itertools import combinations
from pathlib import Path

import openpyxl
import pytest

from groupwise import Config
from groupwise.data.run_data import read_run_data
from groupwise.training.separation import separate
from groupwise.types import no_progress
from tests.helpers.rows import PAIRS, ROWS, load, read, worked


def test_prepare(cli, jsonl):
    plain = [*map(worked, range(4)), {"question": "Which?", "answer": "x^2"}, {"question": "Open"}]
    out = cli("data", "prepare", jsonl("plain.jsonl", plain), "--output", "rows.jsonl").out
    rows = read("rows.jsonl")
    assert Counter(row["example_type"] for row in rows) == {
        "solution": 5,
        "finalization": 4,
        "programming": 5,
        "tutor": 8,
        "test_programming": 4,
        "architect": 5,
    }
    assert "tutor: 8 rows; 2 problems do not suit it" in out
    partial = next(row for row in rows if row["example_type"] == "finalization")
    assert (partial["answer"], partial["level"]) == ("103", 1)
    assert partial["partial_solution"] == "<step>Step 1: First 11*3 = 33.</step>"
    for row in (row for row in rows if row["example_type"] == "tutor"):
        assert (f"boxed{{{row['answer']}}}" in row["model_solution"]) == row["is_correct"]
        assert (row["wrong_step"] is None) == row["is_correct"]

    cli("data", "prepare", jsonl("back.jsonl", plain[::-1]), "--output", "again.jsonl")
    cli("data", "prepare", "plain.jsonl", "--output", "other.jsonl", "--seed", 1)
    assert (
        sorted(map(str, read("again.jsonl")))
        == sorted(map(str, rows))
        != sorted(map(str, read("other.jsonl")))
    )


def test_prepare_from_a_conversation_or_from_attempts(cli, jsonl):
    question, solution = worked(0)["question"], worked(0)["answer"]
    turns = zip(("system", "user", "assistant"), ("In cents.", question, solution), strict=True)
    jsonl("chat.jsonl", [{"messages": [{"role": r, "content": text} for r, text in turns]}])
    row = {"prompt": question, "answer": 103, "model_solution": solution}
    jsonl("attempts.jsonl", [row | {"is_correct": False}, row | {"is_correct": True}])
    cli("data", "filter", "attempts.jsonl", "--output", "kept.jsonl")
    for name, system in (("chat", "In cents."), ("kept", None)):
        cli("data", "prepare", f"{name}.jsonl", "--tasks", "tutor", "--output", f"{name}2.jsonl")
        assert [each.get("system") for each in read(f"{name}2.jsonl")] == [system] * 2


def test_filter(cli, jsonl):
    rows = [
        {"prompt": "Angle A. Then B is 3. What is C?", "answer": "1,200"},
        {"prompt": "Roots?", "answer": "1, 2"},
        {"prompt": "See https://example.org/a.png", "answer": 1},
        {"prompt": "Pick: $\\textbf{(A)} 1 \\textbf{(B)} 2 \\textbf{(C)} 3$", "answer": 1},
        {"prompt": "Pick\nA) 1\nB) 2\nC) 3", "answer": 1},
        {"prompt": "angle a.  Then B is 3. What is C?", "answer": 1200},
    ]
    out = cli("data", "filter", jsonl("rows.jsonl", rows), "--output", "kept.jsonl").out
    assert read("kept.jsonl") == rows[:1]
    assert "choices: 2 left out" in out
    cli("data", "filter", "rows.jsonl", "--drop", "links", "--output", "most.jsonl")
    assert len(read("most.jsonl")) == 5


ATTEMPTS = [
    {"prompt": prompt, "answer": gold, "problem_index": index, "pass_rate": rate}
    | {"is_correct": attempt >= 4 - 4 * rate}
    for index, (prompt, gold, rate) in enumerate(
        [
            ("The capital of Peru?", "Lima", 0),
            ("What does https://example.org sell?", "nothing", 0.25),
            ("Pick\nA) red\nB) green\nC) blue", "B", 0.5),
            ("What is 6 times 7?", "42", 0.5),
            ("The capital of Chad?", "N'Djamena", 0.75),
        ]
    )
    for attempt in range(4)
]


@pytest.mark.parametrize(
    ("flags", "kept"), [([], [0, 1, 2, 3]), (["--drop", "links, choices"], [0, 3])]
)
def test_a_pass_rate_brings_no_other_filter(cli, jsonl, flags, kept):
    source = jsonl("attempts.jsonl", ATTEMPTS)
    cli("data", "filter", source, "--pass-rate", 0, 0.5, *flags, "--output", "hard.jsonl")
    rows = [(row["problem_index"], row["is_correct"]) for row in read("hard.jsonl")]
    assert rows == [(index, index > 0) for index in kept]


def test_a_pass_rate_of_the_users_own_drops_no_repeat(cli):
    Path("a.csv").write_text(
        "prompt,answer,solved\nHi?,yes,0.1\nHi?,yes,0.2\nOh?,no,0.9\nEh?,no,\n"
    )
    flags = ["--columns", "pass_rate=solved", "--pass-rate", 0, 0.5, "--output", "b.jsonl"]
    cli("data", "filter", "a.csv", *flags)
    assert [row["solved"] for row in read("b.jsonl")] == ["0.1", "0.2"]


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


COPIES = {
    "another system message": lambda n: [
        {"prompt": f"Q{n}", "answer": n, "system": system} for system in (None, "Be brief.")
    ],
    "look-alike letters": lambda n: [{"prompt": f"{q}{n}", "answer": n} for q in "Q\uff31"],
    "after an example": lambda n: [chat(f"Q{n}", "A"), chat("Example", "B", f"Q{n}", "A")],
    "as a first turn": lambda n: [chat(f"Q{n}", "A"), chat(f"Q{n - n % 2}", "A", f"R{n}", "B")],
    "a gold for each system message": lambda n: [
        {"prompt": f"Q{n}", "answer": n * factor + 1, "system": f"Times {factor}."}
        for factor in (2, 3)
    ],
    "told apart by spacing": lambda n: [
        {"prompt": f"X{gap}{n}", "answer": len(gap)} for gap in (" ", "  ")
    ],
    "a document each": lambda n: [{"prompt": "Sum up.", "system": f"D{n}", "answer": n}] * 2,
}


@pytest.mark.parametrize("copies", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("seed", range(3))
def test_training_finds_no_overlap_in_a_split(cli, jsonl, copies, seed):
    source = jsonl("rows.jsonl", [row for n in range(30) for row in copies(n)])
    cli("data", "split", source, "--output", "parts", "--test", 0.2, "--seed", seed)
    assert sum(len(read(file)) for file in Path("parts").iterdir()) == 60
    for trained, judged in combinations(("train", "valid", "test"), 2):
        config = Config(data=f"parts/{trained}.jsonl", eval_data=f"parts/{judged}.jsonl")
        assert separate(config, read_run_data(config), no_progress).removed == 0


def test_output_is_where_it_was_asked_for_if_a_task_changes_directory(cli, jsonl, tmp_path):
    Path("elsewhere").mkdir()
    Path("task.py").write_text(
        "import os\nimport groupwise.tasks.math as math\nos.chdir('elsewhere')\n"
        "class Own(math.TASKS['solution']):\n    name = 'own'\n"
    )
    source = jsonl("rows.jsonl", [worked(0)])
    cli("data", "prepare", source, "--tasks", "task.py:Own", "--output", "out.jsonl")
    assert (Path.cwd().name, len(read(tmp_path / "out.jsonl"))) == ("elsewhere", 1)


def test_a_split_is_seeded_and_leaks_nothing(cli, jsonl):
    rows = [
        {"prompt": f"Q{n}" if copy % 2 else f" q{n}", "answer": n}
        for n in range(10)
        for copy in range(100)
    ]

    def split(folder, *flags):
        out = cli(
            "data", "split", jsonl("rows.jsonl", rows), "--output", folder, "--test", 0.2, *flags
        ).out
        assert "990 rows repeat" in out
        return [
            {row["answer"] for row in read(f"{folder}/{name}.jsonl")}
            for name in ("train", "valid", "test")
        ]

    parts = split("a")
    assert ([len(part) for part in parts], set.union(*parts)) == ([7, 1, 2], set(range(10)))
    rows.reverse()
    assert split("b") == parts != split("c", "--seed", 1)


def test_merge(cli, jsonl):
    files = jsonl("a.jsonl", ROWS[:3]), jsonl("b.jsonl", ROWS[1:])
    assert "2 identical rows" in cli("data", "merge", *files, "--output", "c.jsonl").out
    assert read("c.jsonl") == ROWS


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "xlsx", "parquet"])
def test_convert_loses_nothing(cli, jsonl, suffix):
    assert (
        cli("data", "convert", jsonl("rows.ndjson", ROWS), "--output", f"out.{suffix}").status == 0
    )
    assert load(f"out.{suffix}") == PAIRS


def test_text_stays_text_in_a_workbook(cli, jsonl):
    source = jsonl("rows.jsonl", [{"prompt": "=1+1", "answer": "-5"}])
    cli("data", "convert", source, "--output", "out.xlsx")
    assert [(c.value, c.data_type) for c in openpyxl.load_workbook("out.xlsx").active[2]] == [
        ("=1+1", "s"),
        ("-5", "s"),
    ]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["convert", "--output", "rows.jsonl"], "never overwritten"),
        (["convert", "--output", "out.xml"], "End its name with"),
        (["convert"], "required: --output"),
        (["prepare", "--output", "o.jsonl", "--tasks", "tuter"], "Did you mean 'tutor'"),
        (["prepare", "--output", "o.jsonl", "--tasks", "tutor"], "No row is left"),
        (["split", "--output", "o", "--valid", 0.9], "leave none"),
        (["filter", "--output", "o.jsonl", "--drop", "all"], "--drop takes"),
        (["filter", "--output", "o.jsonl", "--pass-rate", 0, 50], "two shares from 0 to 1"),
        (["filter", "--output", "o.jsonl", "--pass-rate", 0, 1], "No row has a pass_rate"),
        (["sort"], "data takes one of the words"),
    ],
)
def test_a_mistake(cli, jsonl, argv, message):
    status, _, error = cli("data", argv[0], jsonl("rows.jsonl", ROWS), *argv[1:])
    assert (status, message in error) == (2, True)
    assert [path.name for path in Path().iterdir()] == ["rows.jsonl"]


def test_show_keeps_to_a_screenful_only_on_a_terminal(cli, jsonl, monkeypatch):
    rows = jsonl("rows.jsonl", [{"prompt": f"Say {n}.", "answer": n} for n in range(21)])
    assert "Row 21" in cli("data", "show", rows).out
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    shown = cli("data", "show", rows).out
    assert ("Row 20" in shown, "Row 21" in shown, "Rows: 21." in shown) == (True, False, True)
    assert len(cli("data", "show", rows, "--json").out.splitlines()) == 21
