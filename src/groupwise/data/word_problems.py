"""One-step word problems in the four operations, for the quickstart.

The numbers and wordings were chosen to be within a 135M model's reach. It knows this arithmetic,
and has to learn to pick the operation and to state the result.
"""

import itertools
import random
from collections.abc import Iterator

HELD_OUT = 200

_NAMES = ("Ana", "Ben", "Chloe", "Dev", "Emma", "Felix", "Grace", "Hugo", "Iris", "Jamal", "Mei")
_THINGS = ("apples", "books", "coins", "cookies", "marbles", "pencils", "shells", "stickers")
_STORIES = {
    "+": (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "{name} has {a} {things} and {other} has {b}. How many {things} do they have together?",
        "There are {a} {things} in a box. {name} puts in {b} more. How many are in the box now?",
        "{name} found {a} {things} on Monday and {b} on Tuesday. How many did {name} find?",
        "{name} had {a} {things}. {other} gave {name} {b} more. How many does {name} have?",
    ),
    "-": (
        "{name} has {a} {things} and gives {b} to {other}. How many does {name} have left?",
        "There are {a} {things} on a table. {name} takes away {b}. How many {things} remain?",
        "{name} had {a} {things} and lost {b} of them. How many {things} does {name} have now?",
        "A jar holds {a} {things}. {name} takes out {b}. How many are still in the jar?",
    ),
    "*": (
        "{name} has {a} boxes with {b} {things} in each. How many {things} are there in all?",
        "{name} collects {b} {things} every day for {a} days. How many {things} is that?",
        "{name} buys {a} packs of {b} {things}. How many {things} does {name} buy?",
        "There are {a} rows of {b} {things}. How many {things} are there?",
    ),
    "/": (
        "{name} shares {a} {things} equally among {b} friends. How many does each friend get?",
        "{name} divides {a} {things} equally between {b} boxes. How many go in each box?",
        "{a} {things} are divided equally among {b} people. How many does each get?",
    ),
}


def generate() -> dict[str, list[dict[str, str]]]:
    """The train and test splits. No calculation is in both, in any wording or operand order."""
    rng = random.Random(0)
    no_borrowing = [(x, y) for x, y in _pairs(1, 9) if x + y <= 10]
    pairs = {"+": _pairs(2, 10), "-": no_borrowing, "*": _pairs(2, 9), "/": _pairs(2, 8)}
    splits: dict[str, list[dict[str, str]]] = {"train": [], "test": []}
    for operation, operands in pairs.items():
        rng.shuffle(operands)
        cut = len(operands) // 4
        shares = (("test", operands[:cut], HELD_OUT // 4), ("train", operands[cut:], 500))
        for split, pool, count in shares:
            splits[split] += itertools.islice(_problems(operation, pool, rng), count)
    for rows in splits.values():
        rng.shuffle(rows)
    return splits


def _pairs(low: int, high: int) -> list[tuple[int, int]]:
    return list(itertools.combinations_with_replacement(range(low, high + 1), 2))


def _problems(
    operation: str, pool: list[tuple[int, int]], rng: random.Random
) -> Iterator[dict[str, str]]:
    seen = set()
    while True:
        x, y = rng.sample(rng.choice(pool), 2)
        calculations = {"+": (x, x + y), "-": (x + y, x), "*": (x, x * y), "/": (x * y, x)}
        a, answer = calculations[operation]
        name, other = rng.sample(_NAMES, 2)
        story = rng.choice(_STORIES[operation])
        prompt = story.format(a=a, b=y, name=name, other=other, things=rng.choice(_THINGS))
        if prompt not in seen:
            seen.add(prompt)
            yield {"prompt": prompt, "answer": str(answer), "calculation": f"{a} {operation} {y}"}
