"""The only code that knows a tensor framework, and the plain Python that plans its work."""

from groupwise.config import Config, ModelOptions
from groupwise.protocols import Backend, Classifier


def load_backend(config: Config, *, training: bool) -> Backend:
    """Load the model. Without `training` it gets no new adapter, and can only sample."""
    from groupwise.backends.pytorch.backend import TorchBackend  # Takes seconds to import.

    return TorchBackend(config, training=training)


def load_classifier(name: str, label: str | None, options: ModelOptions) -> Classifier:
    """A reward model: its one output or, with `label`, that label's probability."""
    from groupwise.backends.pytorch.classifier import TorchClassifier

    return TorchClassifier(name, label, options)
