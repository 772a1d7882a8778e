"""A task of your own: its prompt, the rows that it can take, and its marking.

groupwise train quickstart --output runs/estimates --rewards examples/own_task.py:Estimation
"""

import groupwise


class Estimation(groupwise.Task):
    name = "estimation"
    instruction = "Estimate the answer to within a tenth, and give one round number."
    components = {  # noqa: RUF012
        "close": groupwise.Component(1.0, merit=True),
        "round": groupwise.Component(0.2),
    }

    def lacks(self, example: groupwise.Example) -> str | None:
        return None if (example.answer or "").isdecimal() else "a whole number as its answer"

    def grade(self, case: groupwise.Case) -> groupwise.Grade:
        answer = case.final_answer()
        if answer is None or not answer.isdecimal():
            return groupwise.Grade({}, correct=False)
        truth = float(case.example.answer or 0)
        close = abs(float(answer) - truth) <= truth / 10
        return groupwise.Grade({"close": close, "round": answer.endswith("0")}, close, answer)
