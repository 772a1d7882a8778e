"""Data parallel: every rank holds the whole model, and their gradients are added up."""

from groupwise.backends.pytorch.backend import TorchBackend
from groupwise.backends.pytorch.learn.learner import TorchLearner
from groupwise.backends.pytorch.process_group import add_up, broadcast_value, copy_from_leader


class DataParallelLearner(TorchLearner):
    """Its methods are collectives."""

    def advance(self, loss: float, learning_rate: float) -> float:
        # A sum, not a mean: each token's weight is already its share of the whole step.
        add_up(self._optimizer.gradients)
        return super().advance(loss, learning_rate)

    def follow_leader(self) -> None:
        """Take rank 0's weights, reference and optimiser."""
        self._policy.version, names = broadcast_value((self.version, sorted(self._state())))
        with self._loading(names) as own:
            copy_from_leader([own[name] for name in names])


class ReplicatedBackend(TorchBackend):
    learner_class = DataParallelLearner
