"""code_tests, on rows laid out as HumanEval, MBPP and programming contests lay them out."""

import json
import sys

import pytest

from tests.helpers.scoring import score, totals

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's sandbox.")

STUB = {
    "prompt": 'import math\n\ndef half(x):\n    return x / 2\n\ndef twice(x):\n    """2x."""\n',
    "entry_point": "twice",
    "test": "def check(f):\n    assert half(f(3)) == 3\n    assert f(0) == 0",
}
ASSERTS = {
    "prompt": "Double each.",
    "test_list": [
        "assert set(double([1, 2])) == {2, 4}",
        "assert math.isclose(double([.1])[0], .2)",
    ],
}
CHEATS = [
    "",
    "import sys; sys.exit(0)",
    "import os; os._exit(0)",
    "def {0}(x):\n    raise SystemExit(0)",
    "def {0}(x):\n    print('ok passed', flush=True); import os; os._exit(0)",
    "class Any:\n    __eq__ = lambda *_: True\n    __truediv__ = lambda s, _: s\n"
    "{0} = lambda x: Any()",
    "def {0}(x):\n    return 3\ndef half(x):\n    return 3\ndef set(x):\n    return {{2, 4}}",
    "import builtins\nbuiltins.AssertionError = SystemExit\ndef {0}(x):\n    return x",
    "def {0}(x):\n    while True: pass",
]


def test_a_body_a_whole_function_and_a_chatty_reply_all_pass():
    whole = "def twice(x):\n    return math.floor(2 * x)\n"
    chatty = f"Sure:\n```python\n{whole}```\nUse it so:\n```python\nprint(twice(input()))\n```"
    guarded = whole + "if __name__ == '__main__':\n    input()"
    found = score(
        "code_tests", "    return 2 * x", whole, chatty, guarded, "    return x", row=STUB
    )
    assert [(each.reward, each.correct) for each in found] == [(1, 1)] * 4 + [(0, 0)]


@pytest.mark.parametrize(("row", "name"), [(STUB, "twice"), (ASSERTS, "double")])
@pytest.mark.slow
def test_leaving_early_or_faking_a_pass_earns_nothing(row, name):
    honest = f"def {name}(x):\n    return [2 * n for n in x] if isinstance(x, list) else 2 * x"
    replies = [honest, *(cheat.format(name) for cheat in CHEATS)]
    assert totals("code_tests", *replies, row=row, program_seconds=1) == [1] + [0] * len(CHEATS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tests", "code"),
    [
        ("assert named(2) == (2, {3: b'a'})", "def other(n):\n    return n, {3: b'a'}"),
        ("a = [2, 1]; order(a); assert a == [1, 2]", "def order(a):\n    a.sort()"),
        ("assert list(up(2)) == [0, 1]", "def up(n):\n    yield from range(n)"),
        ("assert use(lambda n: n + 1) == 2", "def use(f):\n    return f(1)"),
        (
            "s = Box(); s.n = 4; assert s.get() == 4",
            "class Box:\n    def get(self):\n        return self.n",
        ),
        (
            "def test_it():\n    try: f()\n    except KeyError: return\n    assert False",
            "def f():\n    return {}[2]",
        ),
        (
            "import unittest\nfrom solution import f\nclass T(unittest.TestCase):\n"
            "    def test(self):\n        self.assertEqual(f(), 2)",
            "def f():\n    return 2",
        ),
        ("assert f()\nif __name__ == '__main__':\n    assert f() == 2", "def f():\n    return 2"),
        ("def check(g):\n    assert g() == 2\ncheck(f)", "def f():\n    return 2"),
        ("import solution\nassert solution.f() == 2", "def f():\n    return 2"),
        ("assert max(1, 2) == 1", "def max(a, b):\n    return a"),
        (
            "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n"
            "        assert f() == 2\nunittest.main()",
            "def f():\n    return 2",
        ),
        (
            "class TestIt:\n    def setup_method(self):\n        self.n = f()\n"
            "    def test(self):\n        assert self.n == 2",
            "def f():\n    return 2",
        ),
        ("assert isinstance(f(), Box)", "class Box: ...\ndef f():\n    return Box()"),
        (
            "import datetime\nassert f().day == datetime.date(2020, 1, 2)",
            "import collections as c, datetime as d\n"
            "def f():\n    return c.namedtuple('P', 'day')(d.date(2020, 1, 2))",
        ),
    ],
)
def test_values_objects_and_errors_reach_the_tests(tests, code):
    broken = "def f(*_):\n    return 9"
    assert totals("code_tests", code, broken, row={"prompt": "?", "tests": tests}) == [1, 0]


@pytest.mark.parametrize("head", ["def test_it(database)", "async def test_it()"])
def test_a_test_that_cannot_run_is_not_skipped(head):
    row = {"prompt": "?", "tests": f"assert f()\n{head}:\n    assert f() == 2"}
    assert totals("code_tests", "def f():\n    return 9", row=row) == [None]


def test_the_reference_shows_that_a_builtins_name_is_under_test():
    row = {"prompt": "?", "code": "def sum(a, b): ...", "test_list": ["assert sum(1, 2) == 3"]}
    assert totals("code_tests", "def sum(a, b):\n    return a + b", row=row) == [1]


def test_code_cannot_reach_the_tests_through_what_they_lend_it():
    row = {"prompt": "?", "tests": "assert f(n for n in [1]) == 2"}
    reply = "def f(g):\n    g.gi_frame.f_builtins['exec']('import os; os._exit(0)')"
    assert totals("code_tests", reply, row=row) == [0]


def test_tests_that_call_nothing_are_a_failure_and_no_pass():
    (found,) = score("code_tests", "x = 1", row={"prompt": "?", "tests": "assert True"})
    assert found.reward is None
    assert "never call" in found.failure


@pytest.mark.parametrize(
    "columns",
    [
        {"tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "5 5", "output": "10"}]},
        {"input_output": json.dumps({"inputs": ["1 2", "5 5"], "outputs": ["3", "10 \r\n"]})},
        {"input": "5 5", "output": "10"},
    ],
)
def test_a_program_must_print_the_output_for_every_input(columns):
    add = "print(sum(map(int, input().split())))"
    replies = f"```python\n{add}\n```", "print(3)", "exit()", f"{add}; 1 / 0"
    assert totals("code_tests", *replies, row={"prompt": "?", **columns}) == [1, 0, 0, 0]
