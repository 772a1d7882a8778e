"""The only code that knows a tensor framework, and the plain Python that plans its work."""

from groupwise.config import Config
from groupwise.protocols import Backend


def load_backend(config: Config, *, training: bool) -> Backend:
    """Load the model. Without `training` it gets no new adapter, and can only sample."""
    from groupwise.backends.pytorch.backend import TorchBackend  # Takes seconds to import.

    return TorchBackend(config, training=training)
