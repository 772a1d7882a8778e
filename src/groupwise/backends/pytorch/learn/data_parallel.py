"""Data parallel: every rank holds the whole model, and their gradients are added up."""

from groupwise.backends.pytorch.learn.learner import TorchLearner
from groupwise.backends.pytorch.process_group import add_up, broadcast_value, copy_from_leader


class ReplicaLearner(TorchLearner):
    """Its methods are collectives."""

    def optimizer_step(self, loss: float, learning_rate: float) -> float:
        # A sum, not a mean: each token's weight is already its share of the whole step.
        add_up(self.optimizer.gradients)
        return super().optimizer_step(loss, learning_rate)

    def copy_leader(self) -> None:
        """Take rank 0's weights, reference and optimiser."""
        names = broadcast_value(sorted(self._state()))
        with self._loading(names) as own:
            copy_from_leader([own[name] for name in names])
