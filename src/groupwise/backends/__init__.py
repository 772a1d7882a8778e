"""The only code that knows a tensor framework, and the plain Python that plans its work."""

import gc
import logging

from groupwise.backends.choosing import Unsuited, is_mlx_quantized, prefers_mlx
from groupwise.backends.protocols import Backend, Classifier
from groupwise.config import Config, ModelOptions
from groupwise.distributed.group import WorkerGroup
from groupwise.errors import UsageError, require

log = logging.getLogger(__name__)


def load_backend(config: Config, *, training: bool, workers: WorkerGroup | None = None) -> Backend:
    """Load the model. Without `training` it gets no new adapter, and cannot learn."""
    if not (training and config.uses_servers) or (workers and workers.place.rank):
        return _load_on(workers, config, training)
    from groupwise.backends.vllm.backend import ServedBackend, connect  # httpx is slow to import.

    servers = connect(config)  # First, since the model may take minutes.
    return ServedBackend(_load_on(workers, config, training), servers, config)


def _load_on(workers: WorkerGroup | None, config: Config, training: bool) -> Backend:
    if workers:
        from groupwise.distributed.data_parallel import DataParallelBackend

        return DataParallelBackend(config, workers)
    if training and config.sharding != "none":
        log.warning("sharding has no effect in one process. To start several, use torchrun.")
    return _load_here(config, training)


def _load_here(config: Config, training: bool) -> Backend:
    if prefers_mlx(config):
        try:
            return _load_mlx(config, training)
        except Unsuited as reason:
            if isinstance(config.model, str) and is_mlx_quantized(config.model):
                remedy = "Only MLX reads these weights, so give the unquantised model."
                raise UsageError(f"MLX cannot do this: {reason}. {remedy}") from reason
            if config.backend == "mlx":
                raise UsageError(f"MLX cannot do this: {reason}. Try backend=pytorch.") from reason
            log.warning("Using PyTorch, since MLX cannot do this: %s.", str(reason))
        from groupwise.backends.mlx.memory import MlxMemory

        gc.collect()
        MlxMemory().release()  # PyTorch's copy of the weights is to take the same memory.
    from groupwise.backends.pytorch.backend import TorchBackend  # Takes seconds to import.

    return TorchBackend(config, training=training)


def _load_mlx(config: Config, training: bool) -> Backend:
    require("mlx_lm", extra="mlx", purpose="The MLX back end")
    if not (isinstance(config.model, str) and isinstance(config.reference_model, str | None)):
        raise Unsuited("it takes a model's name or folder, not a loaded one")
    from groupwise.backends.mlx.backend import MlxBackend

    return MlxBackend(config.replace(backend="mlx"), training=training)


def load_classifier(name: str, label: str | None, options: ModelOptions) -> Classifier:
    """A reward model: its one output or, with `label`, that label's probability."""
    from groupwise.backends.pytorch.classifier import TorchClassifier

    return TorchClassifier(name, label, options)


def count_gpus() -> int:
    """The CUDA devices that this process may use."""
    from groupwise.backends.pytorch.device import count_gpus

    return count_gpus()
