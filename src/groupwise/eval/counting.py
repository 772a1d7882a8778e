"""Which of an evaluation's problems say something about new ones."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from groupwise.config import DataSpec
from groupwise.data.overlap import Fingerprints, Mask, overlap, problem_keys, repeats
from groupwise.errors import UsageError
from groupwise.rewards.grader import Grader
from groupwise.runs.evaluation import Reason
from groupwise.runs.held_out import chose_weights
from groupwise.runs.identity import problem_ids
from groupwise.runs.trained_on import behind
from groupwise.types import Problem


class CountedProblems:
    """The problems that `groupwise eval` puts to a model, and which of them its figures count."""

    def __init__(self, problems: Sequence[Problem], grader: Grader, options: DataSpec) -> None:
        self.problems, self.ids, self._options = problems, problem_ids(problems), options
        self.dropped = unfit(problems, grader, options)
        """The problems that no figure counts, by index. Their attempts are still saved."""
        self.kept = [p for index, p in enumerate(problems) if index not in self.dropped]
        if not self.kept:
            raise UsageError(
                f"No reply can match any gold answer, such as {problems[0].answer!r:.60}. Mend "
                "them, or choose other rewards."
            )

    def seen_by(self, *models: Any) -> dict[int, Reason]:
        """Return the kept problems that trained or chose the weights, if a run made those."""
        chose = chose_weights(*models)
        seen: dict[int, Reason] = {i: "chose" for i, key in enumerate(self.ids) if key in chose}
        seen |= trained_among(self.problems, behind(*models), self._options)
        return {index: seen[index] for index in sorted(seen.keys() - self.dropped.keys())}


def without_repeats(problems: Sequence[Problem], options: DataSpec) -> list[Problem]:
    """Return each problem's first row. Counting its copies too would narrow an interval falsely."""
    return list(compress(problems, ~_repeats(problems, options)))


def unfit(problems: Sequence[Problem], grader: Grader, options: DataSpec) -> dict[int, Reason]:
    """Return the problems that say nothing more of any model, by index, each with the reason."""
    golds = grader.unmatchable(problems)
    reasons: dict[int, Reason] = {
        index: "unmatchable" for index, problem in enumerate(problems) if problem.answer in golds
    }
    return reasons | dict.fromkeys(np.flatnonzero(_repeats(problems, options)).tolist(), "repeat")


def trained_among(
    problems: Sequence[Problem], trained: Fingerprints, options: DataSpec
) -> dict[int, Reason]:
    """Return the problems that are among those trained on, by index."""
    _, is_trained = overlap(trained, Fingerprints.of(problems, options))
    return dict.fromkeys(np.flatnonzero(is_trained).tolist(), "trained")


def _repeats(problems: Sequence[Problem], options: DataSpec) -> Mask:
    return repeats(problem_keys(Fingerprints.of(problems, options, by_task=True)))
