"""The only code that knows a tensor framework, and the registry through which it is loaded."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, TypeVar

from groupwise.backends.choosing import Unsuited, is_mlx_quantized, prefers_mlx
from groupwise.backends.common.model import LocalModel, LocalSampler, StartingWeights
from groupwise.backends.protocols import Backend, Classifier
from groupwise.config import Config, ModelOptions, ModelSpec
from groupwise.errors import UsageError, require

log = logging.getLogger(__name__)

T = TypeVar("T")

REGISTRY = {
    "pytorch": ("pytorch.backend:TorchModel", "pytorch.learn.learner:TorchLearner"),
    "ddp": ("pytorch.backend:TorchModel", "pytorch.learn.data_parallel:ReplicaLearner"),
    "fsdp": ("pytorch.fsdp.backend:ShardedModel", "pytorch.fsdp.learner:ShardedLearner"),
    "mlx": ("mlx.backend:MlxModel", "mlx.learner:MlxLearner"),
}
"""Each back end's `LocalModel` and `Learner`, by name: a framework takes seconds to import."""


def load_model(spec: ModelSpec) -> LocalModel:
    """A model that samples and scores, and does not learn."""
    model: LocalModel = _on_best_framework(spec, None, lambda name: _classes(name)[0](spec, None))
    return model


def load_backend(config: Config, *, among_ranks: bool = False) -> Backend:
    """The policy, ready to train, with its reference."""
    if among_ranks:
        return _join("fsdp" if config.sharding == "fsdp" else "ddp", config)
    if config.sharding != "none":
        log.warning("sharding has no effect in one process. To start several, use torchrun.")
    return _on_best_framework(config, config.reference_model, lambda name: _join(name, config))


def _join(name: str, config: Config) -> Backend:
    model_class, learner_class = _classes(name)
    # First, so that the policy's memory plan counts it.
    separate = None if config.reference_model is None else model_class(_reference(config), None)
    model = model_class(config, config)
    info = model.info
    if separate:
        if separate.info.vocabulary < info.vocabulary:
            raise UsageError(
                f"reference_model has {separate.info.vocabulary:,} tokens, but the model can write "
                f"{info.vocabulary:,}. Give a reference with the model's vocabulary."
            )
        lengths = info.context_length, separate.info.context_length
        info = replace(info, context_length=min(filter(None, lengths), default=None))
        separate.planner = model.planner
    reference = separate or (StartingWeights(model) if config.uses_reference else None)
    learner = learner_class(model, reference, config)
    return Backend(info, model, reference, LocalSampler(model), learner, model.planner)


def _classes(name: str) -> list[Any]:
    return [resolve_name(f"{__name__}.{path}") for path in REGISTRY[name]]


def _reference(config: Config) -> ModelSpec:
    source = config.reference_model
    if source is config.model and not isinstance(source, str):
        raise UsageError("reference_model is the model that trains. Leave it unset, or copy it.")
    quantization = config.quantization if isinstance(source, str) else "none"
    return ModelSpec.replace(config, model=source, adapter=None, quantization=quantization)


def _on_best_framework(spec: ModelSpec, reference: Any, load: Callable[[str], T]) -> T:
    if spec.model is None:
        raise UsageError("There is no model. Give model: a Hub name or a folder.")
    is_named = isinstance(spec.model, str) and isinstance(reference, str | None)
    if spec.backend == "mlx" or (spec.backend == "auto" and is_named and prefers_mlx(spec)):
        require("mlx_lm", extra="mlx", purpose="The MLX back end")
        spec.replace(backend="mlx")  # Refuses the options that are PyTorch's.
        try:
            if not is_named:
                raise Unsuited("it takes a model's name or folder, not a loaded one")
            return load("mlx")
        except Unsuited as reason:
            if isinstance(spec.model, str) and is_mlx_quantized(spec.model):
                remedy = "Only MLX reads these weights, so give the unquantised model."
                raise UsageError(f"MLX cannot do this: {reason}. {remedy}") from reason
            if spec.backend == "mlx":
                raise UsageError(f"MLX cannot do this: {reason}. Try backend=pytorch.") from reason
            log.warning("Using PyTorch, since MLX cannot do this: %s.", str(reason))
        from groupwise.backends.mlx.memory import MlxMemory

        gc.collect()
        MlxMemory().release()  # PyTorch's copy of the weights is to take the same memory.
    return load("pytorch")


def load_classifier(name: str, label: str | None, options: ModelOptions) -> Classifier:
    """A reward model: its one output or, with `label`, that label's probability."""
    from groupwise.backends.pytorch.classifier import TorchClassifier

    return TorchClassifier(name, label, options)


def count_gpus() -> int:
    """The CUDA devices that this process may use."""
    from groupwise.backends.pytorch.device import count_gpus

    return count_gpus()
