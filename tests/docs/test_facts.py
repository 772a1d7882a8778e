"""What the manual copies from the source is still what the source says."""

import ast
import re

import pytest

from groupwise.algorithm.advantages import group_advantages
from groupwise.cli.reference import pages
from groupwise.config import Config
from tests import ROOT
from tests.helpers.scoring import totals

DOCS = ROOT / "docs"


def test_the_generated_pages_are_current():
    for name, text in pages().items():
        assert (DOCS / name).read_text("utf-8") == text, f"Run `make docs` to update {name}."


def test_the_worked_group_has_the_codes_numbers():
    page = (DOCS / "start/grpo.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| \d \| (.+?) \| (\d) \| \S+ \| (\S+) \|$", page)
    replies, rewards, advantages = zip(*rows, strict=True)
    scored = totals(["accuracy"], *replies, row={"prompt": "How many?", "answer": 15})
    assert scored == list(map(float, rewards))
    options = Config()
    (computed,) = group_advantages([scored], options.advantage_scaling, options.advantage_baseline)
    assert list(map(float, advantages)) == pytest.approx(computed, abs=0.005)
    picture = re.findall(r">([^<]+)</text>", (DOCS / "start/grpo.svg").read_text("utf-8"))
    assert {*replies, *advantages} <= set(picture)


def test_troubleshooting_quotes_real_messages():
    texts = "\n".join(
        node.value
        for file in (ROOT / "src/groupwise").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quotes = re.findall(r'(?m)^\| "(.+?)" \|', (DOCS / "troubleshooting.md").read_text("utf-8"))
    parts = [part.strip() for quote in quotes for part in quote.split("…")]
    assert parts
    assert [part for part in parts if part not in texts] == []


def test_a_flag_with_two_values_is_written_as_it_is_typed():
    assert "`--pass-rate LOW HIGH`" in pages()["commands.md"]
