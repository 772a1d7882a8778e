"""Splitting solutions, checking their arithmetic, and putting flaws into them."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from groupwise.tasks.math.arithmetic import calculations, soundness
from groupwise.tasks.math.flaws import with_flaw
from groupwise.tasks.math.steps import show_steps, split_steps, worked_steps


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("So 3 * (4 + 1) = 15, and 15 - 2 = 12.", [True, False]),
        ("She pays $1,200 + $30.50 = $1,230.50 today", [True]),
        ("$6 \\times 7 = 42$ and 8 \u00f7 2 = 4 and 3 x 2 = 7", [True, True, False]),
        ("10 / 3 = 3.33, 2 / 3 = 0.66, 2 / 3 = 0.68", [True, True, False]),
        ("A = (-9 - 5 - 0) = (-9 - 5) = -14.", [True]),
        ("2 boys * 6 + 3 = 15", []),
        ("15 pages x 1/3 = 5, and 1/3 = 0.\\overline{3}", []),
        ("half of 10 + 2 = 7", []),
        ("2x + 3 + 4 = 11, or 2^3 + 1 = 9", []),
        ("30 / 60 = 50%, or 7 / 2 = 3 remainder 1", []),
        ("1 / 0 = 5, 9 ** 9 = 1, () = 3", []),
    ],
)
def test_calculations(text, holds):
    assert [each.holds for each in calculations(text)] == holds


@given(st.text("0123456789+-*/()=$.,x ", max_size=60))
def test_any_text_can_be_checked(text):
    assert -1 <= soundness(text) <= 1


@given(st.lists(st.integers(1, 999), min_size=2, max_size=5), st.data())
def test_the_checker_agrees_with_python(numbers, data):
    signs = [data.draw(st.sampled_from("+-*")) for _ in numbers[1:]]
    side = " ".join(f"{n} {sign}" for n, sign in zip(numbers, [*signs, "="], strict=True))
    value = eval(side.removesuffix("="))
    assert (soundness(f"So {side} {value}."), soundness(f"So {side} {value + 1}.")) == (1, -1)


@pytest.mark.parametrize(
    ("solution", "steps"),
    [
        ("<step>Step 1: a</step> <step>Step 2: b</step>", ["a", "b"]),
        ("Intro\nStep 1: a\nmore\n**Step 2:** b", ["a\nmore", "b"]),
        ("2*3 = <<2*3=6>>6\n\nb", ["2*3 = 6", "b"]),
        ("We get $1. A$. Then \\[x.\nY\\] holds.", ["We get $1. A$.", "Then \\[x.\nY\\] holds."]),
        ('["Step 1: a", "b"]', ["a", "b"]),
        (None, []),
    ],
)
def test_splitting(solution, steps):
    assert split_steps(solution) == steps


@pytest.mark.parametrize(
    "solution", ["A.\nB.\n#### 7", "A. B. #### 7", "Step 1: A.\nStep 2: B\n#### 7"]
)
def test_a_closing_marker_becomes_a_box(solution):
    assert worked_steps(solution) == ["A.", "B. The answer is \\boxed{7}."]


@given(st.integers(0, 500))
def test_a_flaw_is_the_first_and_only_slip_and_reaches_the_answer(seed):
    rng = random.Random(seed)
    a, b, c, d = rng.sample(range(11, 30), 4)
    total = a * b + c
    text = f"It is {a}*{b} = {a * b} pears.\nThen {a * b} + {c} = {total}.\n"
    text += f"So {total} * {d} = {total * d}\n#### {total * d}"
    steps = worked_steps(text)
    assert split_steps(show_steps(steps)) == steps
    changed, wrong = with_flaw(f"{a} {b} {c} {d}", steps, rng)
    assert changed[: wrong - 1] == steps[: wrong - 1]
    assert [soundness(step) for step in changed] == [-1 if n == wrong else 1 for n in (1, 2, 3)]
    assert f"\\boxed{{{total * d}}}" not in changed[-1]
