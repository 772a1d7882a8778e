"""Whether a server writes with the learner's model: a few tokens, scored by both."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from groupwise.backends.common.scheduling import TokenSequence
from groupwise.backends.protocols import Model
from groupwise.errors import UsageError
from groupwise.types import Request, Sampling, TokenGroup, TokenIds

PROMPT_TOKENS, NEW_TOKENS, COMPLETIONS = 64, 16, 4

TOLERANCE = 0.15
"""For the mean gap in log-probability, at temperature 1. Either side may round to bfloat16."""


def question(like: Request, temperature: float) -> tuple[Request, Sampling]:
    """The start of a real prompt, so that the server has it cached if its cache is stale."""
    request = Request(like.prompt_ids[:PROMPT_TOKENS], min(like.max_tokens, NEW_TOKENS), (0,))
    return request, Sampling(COMPLETIONS, temperature, lambda ids: False)


@dataclass(frozen=True)
class Probe:
    """It outlasts the learner's version, so a restarted server can be checked from any thread."""

    request: Request
    sampling: Sampling
    expected: dict[TokenIds, float]
    """The learner's log-probability of the last token, for each beginning of a completion."""

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], model: Model, vocabulary: int) -> Self:
        request, sampling = sequences[0].request, sequences[0].sampling
        # Another model may write tokens that ours lacks.
        written = sorted(
            {tuple(sequence.ids) for sequence in sequences if max(sequence.ids) < vocabulary}
        )
        (found,) = (
            model.logprobs([TokenGroup(request.prompt_ids, tuple(written))]) if written else [[]]
        )
        expected = {
            beginning: logprob
            for ids, logprobs in zip(written, found, strict=True)
            for beginning, logprob in zip(_beginnings(ids), logprobs, strict=True)
        }
        return cls(request, sampling, expected)

    def check(self, sequences: Sequence[TokenSequence], url: str) -> float:
        """Returns the mean gap, if it is one that rounding could make."""
        gaps = [
            abs(self.expected[beginning] - logprob)
            for sequence in sequences
            for beginning, logprob in zip(_beginnings(sequence.ids), sequence.logprobs, strict=True)
            if beginning in self.expected
        ]
        # A low temperature magnifies rounding.
        if gaps and statistics.fmean(gaps) <= TOLERANCE / min(1, self.sampling.temperature):
            return statistics.fmean(gaps)
        fault = "it writes other tokens"
        if gaps:
            fault = f"its log-probabilities are off by {statistics.fmean(gaps):.2f} on average"
        raise UsageError(
            f"The server at {url} does not have the trainer's model: {fault}. Start it afresh with "
            "the same --model and --dtype, and no --quantization."
        )


def _beginnings(ids: Sequence[int]) -> Iterator[TokenIds]:
    return (tuple(ids[:end]) for end in range(1, len(ids) + 1))
