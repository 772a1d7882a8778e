"""Arrange a step as a tree of segments, so that no token is computed twice and none is padding.

     shared prefix ─┬─ rest of prompt 1 ─┬─ completion 1
                    │                    └─ completion 2
                    └─ rest of prompt 2 ─── ...

A prompt's last token goes at the head of each completion's segment, in place of the completion's
last token, which predicts nothing. So every position of a completion segment predicts one sampled
token, and a prompt segment is needed only for its keys and values.

Short completions of one prompt share a segment, in which a common beginning stands once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from groupwise.types import Index, Media, ModelInput, Shape, TokenGroup, TokenIds, TokenKey

T = TypeVar("T")

BUNDLE_TOKENS = 192
"""Sequences that are this short together share a call to attention, which costs less than the
products that their mask discards."""
WORTH_SHARING = 16
"""Longer sequences share a segment if this many first tokens agree, as in many episodes."""


@dataclass(frozen=True, eq=False)
class Segment:
    """A node of the prefix tree: part of a prompt, or a trie of completions.

    A token attends to all of the segment's ancestors and, causally, to the tokens on its path.
    """

    ids: TokenIds
    parent: "Segment | None"
    paths: Sequence[Sequence[int]]
    """Each sequence in the segment, as indices into `ids`. A prompt has one path."""
    completions: Mapping[Index, TokenIds] = field(default_factory=dict)
    """The completion that each path predicts, by its index. Empty in a prompt segment."""
    media: tuple[Media, ...] = ()
    """The images that begin in it or in its ancestors, placed in the whole sequence."""

    @property
    def start(self) -> int:
        """The position of the first token."""
        return self.parent.start + len(self.parent.ids) if self.parent else 0

    @property
    def positions(self) -> list[int]:
        return self._lay_out(range(self.start, self.start + len(path)) for path in self.paths)

    @property
    def predictions(self) -> list[int]:
        """The sampled token that follows each of `ids`."""
        return self._lay_out(self.completions.values())

    def _lay_out(self, along_paths: Iterable[Sequence[int]]) -> list[int]:
        """Return a value for each of `ids`, given the values along each path."""
        values: dict[int, int] = {}
        for path, row in zip(self.paths, along_paths, strict=True):
            values.update(zip(path, row, strict=True))
        return [values[index] for index in range(len(self.ids))]

    @property
    def ancestors(self) -> list["Segment"]:
        return [*self.parent.ancestors, self.parent] if self.parent else []


@dataclass(frozen=True)
class Pass:
    """Segments that go through the model together, and the passes that attend to them.

    A pass with children holds prompt segments. One without holds completions.
    """

    segments: Sequence[Segment]
    children: Sequence["Pass"] = ()


def shared_length(prompts: Sequence[Sequence[TokenKey]]) -> int:
    """Return the length of the prompts' common prefix, which excludes any prompt's last token."""
    length = min(map(len, prompts)) - 1
    for prompt in prompts:
        if prompt[:length] != prompts[0][:length]:
            length = common_length(prompt, prompts[0])
    return length


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of two sequences' common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def shared_prefix(prompts: Sequence[ModelInput]) -> ModelInput:
    """Return the prompts' common prefix, which excludes any prompt's last token."""
    return prompts[0].prefix(shared_length([prompt.keys for prompt in prompts]))


def shape_of(
    prompts: Sequence[Sequence[TokenKey]], group_size: int, completion_length: int
) -> Shape:
    longest = max(map(len, prompts))
    shape = Shape(len(prompts), group_size, longest, completion_length, shared_length(prompts))
    in_images = (list(map(type, prompt)).count(tuple) for prompt in prompts)
    return replace(shape, image_tokens=max(in_images))


def shape_of_groups(groups: Sequence[TokenGroup]) -> Shape:
    size = max(len(group.completions) for group in groups)
    longest = max(len(ids) for group in groups for ids in group.completions)
    shape = shape_of([group.prompt.keys for group in groups], size, longest)
    sources = ([groups[number].prompt.keys for number in part] for part in by_source(groups))
    return replace(shape, shared_length=max(map(shared_length, sources)))


def by_source(groups: Sequence[TokenGroup]) -> list[list[int]]:
    """Return the groups' numbers, in a list for each source."""
    sources = dict.fromkeys(group.source for group in groups)
    return [[n for n, group in enumerate(groups) if group.source == source] for source in sources]


def extend(parent: Segment | None, whole: ModelInput) -> Segment | None:
    """Return the segment that continues `parent` to the end of `whole`, or `parent` if it has."""
    ids = whole.ids[parent.start + len(parent.ids) if parent else 0 :]
    return Segment(ids, parent, [range(len(ids))], media=whole.media) if ids else parent


def completion_segments(
    group: TokenGroup, number: int, prompt: Segment | None, max_tokens: int
) -> list[Segment]:
    """Return a group's completions as tries of at most `max_tokens`, unless one alone is longer.

    `number` is the group's index in the step, and `prompt` is the segment that the tries follow.
    """
    segments = []
    ids: list[int] = []
    paths: list[list[int]] = []
    members: dict[Index, TokenIds] = {}
    previous: TokenIds = ()
    # In sorted order, a completion shares the most with the one before it.
    for index, completion in sorted(enumerate(group.completions), key=lambda pair: pair[1]):
        shared = common_length(previous, completion)
        limit = max_tokens if shared >= WORTH_SHARING else min(max_tokens, BUNDLE_TOKENS)
        if members and len(ids) + len(completion) - shared > limit:
            segments.append(Segment(tuple(ids), prompt, paths, members, group.prompt.media))
            ids, paths, members, shared = [], [], {}, 0
        inputs = (group.prompt.ids[-1:] + completion[:-1])[shared:]
        shared_path = paths[-1][:shared] if paths else []
        paths.append([*shared_path, *range(len(ids), len(ids) + len(inputs))])
        ids += inputs
        members[number, index] = previous = completion
    return [*segments, Segment(tuple(ids), prompt, paths, members, group.prompt.media)]


def indices_of(segments: Sequence[Segment]) -> list[Index]:
    return [index for segment in segments for index in segment.completions]


def joined_paths(segments: Sequence[Segment]) -> list[list[int]]:
    """Return every path, as indices into the concatenation of the segments' tokens."""
    paths, offset = [], 0
    for segment in segments:
        paths += [[offset + index for index in path] for path in segment.paths]
        offset += len(segment.ids)
    return paths


def plan_passes(
    groups: Sequence[TokenGroup], max_tokens: int, known: Segment | None = None
) -> list[Pass]:
    """Return the roots of a tree of passes, of at most `max_tokens` unless a segment is longer.

    `known` is a prefix of every prompt that has already been computed. It gets the first pass to
    itself.
    """
    sources = [list(range(len(groups)))] if known else by_source(groups)
    return [root for numbers in sources for root in _roots(groups, numbers, max_tokens, known)]


def _roots(
    groups: Sequence[TokenGroup], numbers: Sequence[int], max_tokens: int, known: Segment | None
) -> list[Pass]:
    """Plan the passes of the groups with these numbers, under the prefix that they share."""
    prefix = known or extend(None, shared_prefix([groups[n].prompt for n in numbers]))
    shared = len(prefix.ids) if prefix else 0

    passes = []
    sizes = [len(group.prompt.ids) - 1 - shared for group in groups]
    for batch in batches(numbers, sizes.__getitem__, max_tokens):
        prompts, completions = [], []
        for number in batch:
            whole = groups[number].prompt
            prompt = extend(prefix, whole.prefix(len(whole) - 1))
            if prompt and prompt is not prefix:
                prompts.append(prompt)
            completions += completion_segments(groups[number], number, prompt, max_tokens)
        children = [Pass(part) for part in batches(completions, lambda s: len(s.ids), max_tokens)]
        passes += [Pass(prompts, children)] if prompts else children

    if prefix is None:
        return passes
    if len(passes) == 1 and passes[0].children and prefix is not known:
        # One pass fewer, at no cost in memory.
        return [Pass([prefix, *passes[0].segments], passes[0].children)]
    return [Pass([prefix], passes)]


def batches(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yield runs of items whose sizes add up to at most `limit`. A larger item stands alone."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
