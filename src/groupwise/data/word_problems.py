"""One-step word problems in the four operations, for the quickstart."""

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
    ),
    "-": (
        "{name} has {a} {things} and gives {b} to {other}. How many does {name} have left?",
        "There are {a} {things} on a table. {name} takes away {b}. How many {things} remain?",
        "{name} had {a} {things} and lost {b} of them. How many {things} does {name} have now?",
    ),
    "*": (
        "{name} has {a} boxes with {b} {things} in each. How many {things} are there in all?",
        "{name} collects {b} {things} every day for {a} days. How many {things} is that?",
        "Each of {a} children has {b} {things}. How many {things} do they have altogether?",
    ),
    "/": (
        "{name} shares {a} {things} equally among {b} friends. How many does each friend get?",
        "{name} packs {a} {things} into bags of {b}. How many bags does {name} fill?",
        "There are {a} {things} in {b} equal piles. How many {things} are in each pile?",
    ),
}


def generate() -> dict[str, list[dict[str, str]]]:
    """The train and test splits. No calculation is in both, in any wording or operand order."""
    rng = random.Random(0)
    pairs = {"+": _pairs(2, 15), "-": _pairs(2, 15), "*": _pairs(2, 12), "/": _pairs(2, 12)}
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
