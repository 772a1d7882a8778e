"""Rows for data files, and ways to read them back."""

import json
from pathlib import Path

from groupwise import Config
from groupwise.data.problems import ProblemReader
from groupwise.data.splits import training_problems

PAIRS = [
    ("Agent's number; in full?", "007"),
    ('Half, or "a half"', "1/2"),
    ("Caf\u00e9\nbill", "12345678901234567"),
    ("No answer", None),
]
ROWS = [{"question": prompt, "answer": answer} for prompt, answer in PAIRS]


def to_problem(row, where):
    return ProblemReader().problem(row, where)


def load(path, **options):
    problems, _ = training_problems(Config(data=str(path), **options))
    return [(problem.prompt, problem.answer) for problem in problems]


def worked(n):
    a, b, c = 11 + n, 70 + n, 33 + 3 * n
    answer = f"First {a}*3 = <<{a}*3={c}>>{c}.\nThen {c} + {b} = {c + b}.\n#### {c + b}"
    return {"question": f"What is {a} times 3, plus {b}?", "answer": answer, "level": n % 5 + 1}


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
