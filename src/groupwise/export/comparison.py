"""How far an export is from the trained policy, on text that the run itself wrote."""

import statistics
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from groupwise.backends import load_model
from groupwise.backends.common.model import LocalModel
from groupwise.config import ModelSpec
from groupwise.errors import UsageError
from groupwise.export.images import example_image, with_example_image
from groupwise.export.prompting import EXAMPLE
from groupwise.export.source import Source
from groupwise.rollout.rendering import Renderer
from groupwise.runs.folder import read_log
from groupwise.types import Logprobs, Problem, TokenGroup

SAMPLES = 8
TOKENS = 64
EXAMPLE_REPLY = "It sold 1,250 buns at $0.80 each, and 1,250 * 0.80 = 1,000. So it took $1,000."


@dataclass(frozen=True)
class Difference:
    """The absolute difference between two models' log-probabilities, over some tokens."""

    mean: float
    largest: float
    tokens: int


class Comparison:
    """Holds the policy's log-probabilities, so that only one model is loaded at a time."""

    def __init__(self, source: Source) -> None:
        renderer = Renderer(source.spec)
        model = _load(source.spec.replace(tokenizer=renderer.tokenizer), bool(source.image_place))
        problems, replies = zip(*_texts(source), strict=True)
        context, self.groups = model.info.context_length or sys.maxsize, []
        for prompt, reply in zip(renderer.encode(problems), replies, strict=True):
            ids = renderer.tokenizer.encode(reply, add_special_tokens=False)[:TOKENS]
            if ids := tuple(ids[: max(0, context - len(prompt.ids))]):
                self.groups.append(TokenGroup(prompt.input, (ids,)))
        if not self.groups:
            raise UsageError("The prompt fills the model's context, so no export can be checked.")
        self._policy = model.logprobs(self.groups)

    def difference(self, other: Logprobs, expected: Logprobs | None = None) -> Difference:
        """Compare log-probabilities with `expected`, which defaults to the policy's."""
        gaps = [
            abs(ours - theirs)
            for (wanted,), (reloaded,) in zip(expected or self._policy, other, strict=True)
            for ours, theirs in zip(wanted, reloaded, strict=True)
        ]
        return Difference(statistics.fmean(gaps), max(gaps), len(gaps))

    def trained_by(self, start: ModelSpec | None) -> Difference | None:
        """How far training moved the model, which is the scale for what rounding costs."""
        try:
            return self.difference(logprobs(start, self.groups)) if start else None
        except UsageError:  # A result outlives the model or the adapter that it began as.
            return None


def logprobs(spec: ModelSpec, groups: Sequence[TokenGroup]) -> Logprobs:
    return _load(spec, any(group.prompt.media for group in groups)).logprobs(groups)


def _load(spec: ModelSpec, has_images: bool) -> LocalModel:
    # Only the fast path takes images. On PyTorch's operators it rounds as the plain one does.
    path = {"fast_path": True, "cpu_kernels": False} if has_images else {}
    model = load_model(spec.replace(temperature=1.0, **path))
    if has_images and model.info.refuses_images:
        raise UsageError(f"The export cannot be checked on an image: {model.info.refuses_images}")
    return model


def _texts(source: Source) -> list[tuple[Problem, str]]:
    """A reply to each of the run's last prompts, and an example for when there are none."""
    rows = read_log(source.run, "samples") if source.run else iter(())
    firsts = (next(group) for _, group in groupby(rows, itemgetter("prompt")))
    logged = [(row["prompt"], row["completion"]) for row in deque(firsts, SAMPLES)]
    if not source.image_place:
        return [(EXAMPLE, EXAMPLE_REPLY), *((Problem(asked), reply) for asked, reply in logged)]
    example = f"{example_image().tag}{EXAMPLE.prompt}", EXAMPLE_REPLY
    return [(with_example_image(asked), reply) for asked, reply in (example, *logged)]
