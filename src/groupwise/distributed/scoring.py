"""Scoring, shared out among a job's ranks by whole groups."""

from collections.abc import Sequence
from dataclasses import replace

from groupwise.config import Config
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.leader import Leader
from groupwise.rewards.custom import Context
from groupwise.rewards.rubric import Rubric
from groupwise.rewards.scores import Score
from groupwise.types import Group


class DataParallelRubric(Rubric):
    def __init__(self, options: Config, workers: WorkerGroup) -> None:
        super().__init__(options)
        self._workers = workers
        workers.introduce(self)

    def score(self, groups: Sequence[Group], context: Context | None = None) -> list[list[Score]]:
        assert isinstance(self._workers, Leader)
        context = context or Context()
        results = self._workers.map(
            self.score_share, groups, [1] * len(groups), context, interruptible=True
        )
        for _, logged in results:
            for name, values in logged.items():
                context.metrics.setdefault(name, []).extend(values)
        return [scores for scores, _ in results]

    def score_share(
        self, groups: Sequence[Group], context: Context
    ) -> list[tuple[list[Score], dict[str, list[float]]]]:
        """Each group's scores. What the rewards logged goes with the first."""
        own = replace(context, metrics={}, columns={})
        scores = super().score(groups, own) if groups else []
        return [(each, {} if index else own.metrics) for index, each in enumerate(scores)]
