import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from groupwise import Config
from groupwise.answers.equivalence import SymbolicChecker, same_answer
from groupwise.answers.extraction import final_answer, gold_answer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>Is it 3?</think><answer> 72 </answer> or 5", "72"),
        ("<answer>\\boxed{15}</answer>", "15"),
        ("<answer>1</answer><answer>2</answer>", None),
        ("<answer>72", None),
        ("<think>It is \\boxed{72}.</think>", None),
        ("<think>It is 72", None),
        ("Perhaps \\boxed{72}? No.</think>The answer is 64.", "64"),
        ("\\boxed{1} no, \\boxed{\\frac{1}{\\sqrt{2}}} in 3 steps", "\\frac{1}{\\sqrt{2}}"),
        ("\\boxed{\\left\\{1\\right.}", "\\left\\{1\\right."),
        ("\\boxed{72", None),
        ("#### 72\n" + "And then 5 more words. " * 25, "72"),
        ("#### Step 2\nSo 6 + 3 = 9", "9"),
        ("**Final Answer:** **58** (from 290)", "58"),
        ("The answer is 5 + 7 = 12 apples.", "12"),
        ("The answer is $x^2$, for 3 reasons.", "x^2"),
        ("Answer: Paris.", "Paris"),
        ("It costs $5 and then $1,250.50.", "1,250.50"),
        ("So the change is -4.", "-4"),
        ("Work out 10-4", "4"),
        ("We get \\(\\frac{1}{2}\\).", "\\frac{1}{2}"),
        ("No idea.", None),
        ("", None),
    ],
)
def test_final_answer(text, expected):
    assert final_answer(text, Config()) == expected


def test_a_cut_off_text_has_an_answer_only_if_it_closed_one():
    assert final_answer("we still subtract from 72", Config(), truncated=True) is None
    assert final_answer("The answer is 7", Config(), truncated=True) is None
    assert final_answer("\\boxed{72}. To check, we", Config(), truncated=True) == "72"


def test_tags_come_from_the_recipe():
    tags = Config(reasoning_tag="reasoning", answer_tag="final")
    assert final_answer("<reasoning><final>1</final></reasoning><final>2</final> 3", tags) == "2"


@given(
    st.lists(
        st.sampled_from(
            [*"${}\\ 1.-/\n=", "\\boxed{", "####", "<answer>", "</answer>", "answer is"]
        )
    )
)
def test_extraction_takes_any_text_and_invents_nothing(pieces):
    text = "".join(pieces)
    for found in (final_answer(text, Config()), gold_answer(text)):
        assert found is None or (found and found in text)


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("6*9 = <<6*9=54>>54\n#### 1,072", "1,072"),
        ("So $\\boxed{\\frac12}$.", "\\frac12"),
        ("007", "007"),
        (" ", None),
    ],
)
def test_gold_answer(field, expected):
    assert gold_answer(field) == expected


@pytest.mark.parametrize(
    ("answer", "gold", "same"),
    [
        ("1250", "1,250", True),
        ("$6.5", "\\$6.50", True),
        ("**58**", "58", True),
        ("2.75", "\\dfrac{11}{4}", True),
        ("\\sqrt{45}", "3\\sqrt{5}", True),
        ("\\text{27}", "27", True),
        ("(3, \\pi/2)", "\\left( 3, \\frac{\\pi}{2} \\right)", True),
        ("172", "72", False),
        ("10000000000000001", "10000000000000000", False),
        ("6", "6\\sqrt{3}", False),
        ("[2,7]", "[2,7)", False),
        ("1/0", "1", False),
    ],
)
def test_same_answer(answer, gold, same):
    assert same_answer(answer, gold) is same


@given(st.integers(-(10**20), 10**20), st.integers(1, 99))
def test_spellings_of_a_number(value, other):
    assert same_answer(f"{value:,}", f"{value}.00")
    assert same_answer(f"{value * other}/{other}", str(value))
    assert not same_answer(str(value + other), str(value))


def test_an_endless_answer_is_wrong_on_time_even_from_a_thread(caplog):
    before = psutil.Process().children()
    checker = SymbolicChecker(deadline=1.0)
    assert checker.equal("\\frac12", "0.5")
    started = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(checker.equal, "9^{9^{9^9}}", "9").result()
    assert time.monotonic() - started < 5
    assert "took too long" in caplog.text
    assert psutil.Process().children() == before
    assert checker.equal("\\frac12", "0.5")
    checker.close()
