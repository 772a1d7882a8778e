"""Rewards of your own: one for a whole completion, and one for each of its steps.

groupwise train quickstart --output runs/custom \\
    --rewards accuracy,examples/custom_reward.py:shows_work,examples/custom_reward.py:sound_steps \\
    --reward-weights 1,0.1,0.2
"""

import operator
import re

# Two whole numbers and their result. What is part of a longer calculation is left alone.
CALCULATION = re.compile(
    r"(?<![\d.,+*/(-])(?<![-+*/] )(\d{1,30}) *([-+*]) *(\d{1,30}) *= *(-?\d{1,60})"
    r"(?![.,]?\d| *[-+*/])"
)
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def shows_work(completions: list[str], **columns: object) -> list[float]:
    """1 for a completion with a calculation in it. Each column of the data is a keyword too."""
    return [float(bool(CALCULATION.search(text))) for text in completions]


def sound_steps(completions: list[str]) -> list[list[tuple[int, float]]]:
    """A process reward: for each calculation, where it ends and whether it holds."""
    return [
        [
            (step.end(), float(OPERATORS[step[2]](int(step[1]), int(step[3])) == int(step[4])))
            for step in CALCULATION.finditer(text)
        ]
        for text in completions
    ]
