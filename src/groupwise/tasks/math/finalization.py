"""finalization: the rest of a solution whose first steps are given."""

import random
from collections.abc import Iterator
from typing import Any

from groupwise.rewards.answers.extraction import numbers_in
from groupwise.rewards.markup import LAYOUT
from groupwise.tasks.math import steps
from groupwise.tasks.math.arithmetic import soundness
from groupwise.tasks.task import Case, Component, Example, Grade, Task
from groupwise.tasks.weights import TIDINESS


class Finalization(Task):
    name = "finalization"
    instruction = (
        "Finish the solution. Do not repeat the given steps, and number yours on from them. "
        f"{LAYOUT} {steps.STEP_LAYOUT}"
    )
    components = {
        "correct": Component(3.0, merit=True),
        "steps": Component(0.5, low=-1),
        "arithmetic": Component(0.2, low=-1),
        "notation": Component(0.1),
        "clarity": Component(0.1, question="How clearly is each new step explained?"),
        "consistency": Component(
            0.1, question="How well do the new steps build on the given ones?"
        ),
        **TIDINESS,
    }

    def rows(self, example: Example, rng: random.Random) -> Iterator[dict[str, Any]]:
        """The first k steps of the reference solution, short of any that boxes the answer."""
        worked = steps.worked_steps(example.columns.get("solution"))
        last = next((i for i, step in enumerate(worked) if "\\boxed" in step), len(worked) - 1)
        if last > 0:
            yield {
                "partial_solution": steps.show_steps(worked[: rng.randint(1, last)]),
                "full_solution": steps.show_steps(worked),
            }

    def lacks(self, example: Example) -> str | None:
        return super().lacks(example) or (None if _given(example) else "a partial_solution")

    def prompt(self, example: Example) -> str:
        return f"{example.problem}\n\nThe solution so far:\n{steps.show_steps(_given(example))}"

    def demonstrate(self, example: Example) -> str | None:
        whole = example.columns.get("full_solution") or example.columns.get("solution")
        return steps.demonstration(whole, example.answer, len(_given(example)))

    def grade(self, case: Case) -> Grade:
        given = _given(case.example)
        new = case.response.replace(steps.show_steps(given), "")
        answer = case.final_answer(new)
        correct = case.is_right(answer)
        results = numbers_in(" ".join(given)) - numbers_in(case.example.problem)
        written = " ".join(steps.written_steps(new))
        marks = {
            "correct": correct,
            "steps": steps.numbering(case.response, first=len(given) + 1, fewest=1),
            "arithmetic": soundness(new),
            "notation": steps.notation(new),
            "clarity": steps.clarity(case.response, given),
            # It takes up something that the given steps worked out, if they worked anything out.
            "consistency": bool(results & numbers_in(written) if results else written),
        }
        return Grade(marks, correct, answer)


def _given(example: Example) -> list[str]:
    return steps.split_steps(example.columns.get("partial_solution"))
