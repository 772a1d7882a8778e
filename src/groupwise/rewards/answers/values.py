"""The shapes that an answer can have."""

from dataclasses import dataclass
from itertools import permutations
from typing import TypeAlias

import sympy

from groupwise.rewards.answers.expressions import Expression


@dataclass(frozen=True)
class Scalar:
    expression: Expression
    unit: str = ""
    places: int = 0
    """How many decimal places it was written with. 0 is an exact form."""


@dataclass(frozen=True)
class Words:
    """Anything that is not read as mathematics. It equals only the same text."""

    text: str


@dataclass(frozen=True)
class Ordered:
    """A tuple, an interval, a matrix or a ratio of three or more terms."""

    items: tuple["Value", ...]
    brackets: str


@dataclass(frozen=True)
class Unordered:
    items: tuple["Value", ...]
    is_bare: bool = False
    """Parted by commas alone, so it may be a tuple that lacks its brackets."""


@dataclass(frozen=True)
class Named:
    """`x = 5`, `f(x) = 2x` or `x < 5`: the name may be left out."""

    name: str
    value: "Value"
    argument: str = ""


@dataclass(frozen=True)
class Relation:
    """`difference operator 0`, where the operator is one of `=≠<≤`."""

    operator: str
    difference: Expression


@dataclass(frozen=True)
class Region:
    """Part of the real line, as a SymPy set."""

    points: Expression


@dataclass(frozen=True)
class Forms:
    """One answer in two forms, as in `\\sqrt{2} \\approx 1.41` or `(C) 12`."""

    main: "Value"
    other: "Value"


Value: TypeAlias = Scalar | Words | Ordered | Unordered | Named | Relation | Region | Forms


def as_points(value: Value) -> Expression | None:
    """The part of the real line that a value can be taken for."""
    match value:
        case Region(points):
            return points
        case Named(value=inner):
            return as_points(inner)
        case Scalar(number):
            return sympy.FiniteSet(number)
        case Ordered((Scalar(low), Scalar(high)), "()" | "(]" | "[)" | "[]" as ends):
            is_real = False not in (low.is_extended_real, high.is_extended_real)
            if is_real and not (high - low).is_extended_nonpositive:
                return sympy.Interval(low, high, ends[0] == "(", ends[1] == ")")
        case Unordered(items):
            parts = [as_points(item) for item in items]
            if None in parts or any(a.is_subset(b) for a, b in permutations(parts, 2)):  # type: ignore[union-attr]
                return None  # The union would lose a member of the list.
            return sympy.Union(*parts)
    return None
