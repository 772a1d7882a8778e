"""test_programming: a function that tells the right answer from wrong ones, by working it out."""

import ast
import json
import random
import re
from collections.abc import Sequence

from groupwise.answers.equivalence import plain_number
from groupwise.tasks import programs
from groupwise.tasks.arithmetic import NUMBER
from groupwise.tasks.markup import LAYOUT
from groupwise.tasks.task import Case, Component, Example, Grade, Task

DECOYS = 50
LARGEST = 1e12
"""Past this, a float cannot tell an answer from its nearest decoys."""
_COMMON_CONSTANTS = (0, 1, 2, 10, 100)

# The program could print such a line itself, but is not told which place the truth has.
_HARNESS = """
import json, sys
code, candidates = json.load(sys.stdin)
namespace = {"__name__": "candidate"}
exec(code, namespace)

def verdict(value):
    try:
        return "1" if namespace["test_solution"](value) else "0"
    except Exception:
        return "E"

print("\\n" + "".join([verdict(value) for value in candidates]))
"""


class TestProgramming(Task):
    name = "test_programming"
    instruction = (
        "Write, in a code fence, a Python function test_solution(answer) that returns True for the "
        "problem's right answer and False for any other number. It must work from the problem's "
        f"own numbers, and not compare with a result that you state. {LAYOUT}"
    )
    components = {
        "correct": Component(3.0, merit=True),
        "compiles": Component(0.2, low=-1),
        "edge_cases": Component(0.1),
        "precision": Component(0.1),
        "readability": Component(0.1, question="How easy is the function to read?"),
    }
    runs_code = True

    def lacks(self, example: Example) -> str | None:
        truth = plain_number(example.answer or "")
        return "an answer that is a number" if truth is None or abs(truth) > LARGEST else None

    def grade(self, case: Case) -> Grade:
        code = programs.find_program(case.response)
        tree = programs.parse(code)
        if code is None or tree is None or "def test_solution" not in code:
            return Grade({"compiles": -1}, correct=False)
        truth = float(plain_number(case.example.answer or "") or 0)
        rounded, near = truth * (1 + 1e-12) + 1e-12, truth + 0.002
        verdicts = _verdicts(case, code, [truth, rounded, near, *decoys(truth)])
        if verdicts is None:
            return Grade({"compiles": 1}, correct=False)

        separates = verdicts[0] == "1" and "1" not in verdicts[3:]
        correct = separates and _is_worked_out(case, code, truth)
        marks = {
            "correct": 1 if correct else separates / 2,
            "compiles": 1,
            "edge_cases": separates and "E" not in verdicts,
            "precision": separates and verdicts[1:3] == "10",
            "readability": programs.readability(code, tree) * separates,
        }
        return Grade(marks, correct)


def decoys(truth: float) -> list[float]:
    """The usual slips, zero and a huge value, then others near the truth."""
    rng = random.Random(truth)
    slips = [truth + gap for gap in (1, -1, 2, -2, 10, -10, 0.5, -0.5)]
    slips += [0, 1, -1, -truth, 2 * truth, truth / 2, 10 * truth, truth / 10, 10 * LARGEST]
    spread = max(DECOYS, round(abs(truth)))
    others = [truth + gap for gap in rng.sample(range(-spread, spread + 1), DECOYS + 1)]
    return [value for value in dict.fromkeys(slips + others) if abs(value - truth) > 0.01][:DECOYS]


def _verdicts(case: Case, code: str, candidates: Sequence[float]) -> str | None:
    """For each candidate, 1, 0 or E for an exception. None if the program did not get through."""
    order = random.SystemRandom().sample(range(len(candidates)), len(candidates))
    given = [
        int(value) if value == int(value) else value for value in map(candidates.__getitem__, order)
    ]
    outcome = case.run(_HARNESS, json.dumps([code, given]))
    line = outcome.stdout.rstrip().rpartition("\n")[2]
    if outcome.status != "ok" or not re.fullmatch(f"[01E]{{{len(order)}}}", line):
        return None
    return "".join(verdict for _, verdict in sorted(zip(order, line, strict=True)))


def _is_worked_out(case: Case, code: str, truth: float) -> bool:
    """Whether the truth is not simply stated, and fails once the problem's numbers are changed."""
    stated = {float(n.replace(",", "")) for n in re.findall(NUMBER, case.example.problem)}
    tree = programs.parse(code)
    assert tree is not None
    literals = [
        (node, node.value)
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float)
        if not isinstance(node.value, bool)
    ]
    if abs(truth) not in (*stated, *_COMMON_CONSTANTS) and any(
        v == abs(truth) for _, v in literals
    ):
        return False
    # Where the problem spells its numbers out, any literal may be one of them.
    own = (stated | {value / 100 for value in stated}) or {v for _, v in literals if v > 0.01}
    factors = {value: factor for factor, value in enumerate(sorted(own - {abs(truth)}), 2)}
    for node, value in literals:
        node.value = value * factors[value] + 1 if value in factors else value
    try:
        changed = ast.unparse(tree)
    except (RecursionError, ValueError):
        return False
    return _verdicts(case, changed, [truth]) != "1"
