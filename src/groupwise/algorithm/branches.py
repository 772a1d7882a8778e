"""Split completions into the plain sequences that a model scores, and join the results.

Most completions are one sequence after their group's prompt. An episode that branches is several
sequences, which may follow other prompts.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from groupwise.types import Branch, Group, Index, Logprobs, ModelInput, TokenGroup


class Part(NamedTuple):
    """The tokens `start:end` of one completion, which make one sequence after one prompt."""

    completion: Index
    start: int
    end: int


def parts_by_prompt(
    groups: Mapping[int, Group], completions: Iterable[Index]
) -> list[tuple[ModelInput, list[Part]]]:
    """Return the completions' parts, in one list for each prompt that they follow in a group."""
    parts: dict[tuple[int, ModelInput], list[Part]] = {}
    for number, index in completions:
        group, start = groups[number], 0
        completion = group.completions[index]
        for prompt, length in completion.branches or [Branch(group.prompt, len(completion.ids))]:
            if length:  # An episode whose environment failed at once has no token.
                part = Part((number, index), start, start + length)
                parts.setdefault((number, prompt), []).append(part)
                start = part.end
    return [(prompt, siblings) for (_, prompt), siblings in parts.items()]


def join_parts(parts: Sequence[Part], logprobs: Logprobs) -> dict[Index, tuple[float, ...]]:
    """Return each completion's log-probabilities, given a model's for `parts`, in that order."""
    joined: dict[Index, tuple[float, ...]] = {}
    for part, values in sorted(zip(parts, chain(*logprobs), strict=True)):
        joined[part.completion] = joined.get(part.completion, ()) + values
    return joined


def completion_logprobs(
    score: Callable[[Sequence[TokenGroup]], Logprobs], groups: Sequence[Group]
) -> Logprobs:
    """Return the log-probabilities that `score` gives each completion's tokens, by group."""
    places = [[(n, i) for i in range(len(group.completions))] for n, group in enumerate(groups)]
    by_prompt = parts_by_prompt(dict(enumerate(groups)), chain(*places))
    tokens = []
    for prompt, parts in by_prompt:
        cuts = [(groups[n].completions[i], slice(start, end)) for (n, i), start, end in parts]
        ids, masks = zip(*((c.ids[cut], c.masks[cut]) for c, cut in cuts), strict=True)
        tokens.append(TokenGroup(prompt, ids, masks if any(masks) else ()))
    joined = join_parts([part for _, parts in by_prompt for part in parts], score(tokens))
    return [[joined.get(place, ()) for place in group] for group in places]
