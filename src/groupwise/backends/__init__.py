"""The only code that knows a tensor framework, and the registry through which it is loaded."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, TypeVar

from groupwise.backends.common.model import LocalModel, StartingWeights
from groupwise.backends.framework import Unsuited, is_mlx_quantized, prefers_mlx
from groupwise.backends.jax import check_environment
from groupwise.backends.protocols import Backend, Classifier
from groupwise.config import Config, ModelOptions, ModelSpec
from groupwise.errors import UsageError, require

log = logging.getLogger(__name__)

T = TypeVar("T")

REGISTRY = {
    "pytorch": ("pytorch.backend:TorchModel", "pytorch.learner:TorchLearner"),
    "ddp": ("pytorch.backend:TorchModel", "pytorch.learner:ReplicaLearner"),
    "fsdp": ("pytorch.fsdp.backend:ShardedModel", "pytorch.fsdp.learner:ShardedLearner"),
    "mlx": ("mlx.backend:MlxModel", "mlx.learner:MlxLearner"),
    "jax": ("jax.backend:JaxModel", "jax.learner:JaxLearner"),
}
"""Each back end's `LocalModel` and `Learner`, by name: a framework takes seconds to import."""


def load_model(spec: ModelSpec) -> LocalModel:
    """Load a model that samples and scores, but does not learn."""
    model: LocalModel = _on_best_framework(spec, (), lambda name: _classes(name)[0](spec, None))
    return model


def load_backend(
    config: Config, *, among_ranks: bool = False, teacher: ModelSpec | None = None
) -> Backend:
    """Load the policy for training, with its reference and any teacher."""
    if among_ranks and not config.is_spmd:
        return _assemble("fsdp" if config.sharding == "fsdp" else "ddp", config, teacher)
    if config.sharding != "none" and not config.is_spmd:
        log.warning("sharding has no effect in one process. To start several, use torchrun.")
    others = [config.reference_model, teacher and teacher.model]
    return _on_best_framework(config, others, lambda name: _assemble(name, config, teacher))


def _assemble(name: str, config: Config, teacher: ModelSpec | None) -> Backend:
    """Build a `Backend` from the model and learner classes that `REGISTRY` has under `name`."""
    model_class, learner_class = _classes(name)
    specs = {"reference_model": _reference_spec(config), "teacher": teacher}
    # These are loaded before the policy, so that its memory plan counts them.
    others = {option: model_class(spec, None) for option, spec in specs.items() if spec}
    model = model_class(config, config)
    info = model.info
    for option, other in others.items():
        if other.info.vocabulary < info.vocabulary:
            raise UsageError(
                f"{option} has {other.info.vocabulary:,} tokens, but the model can write "
                f"{info.vocabulary:,}. Give one with the model's vocabulary."
            )
        lengths = info.context_length, other.info.context_length
        info = replace(info, context_length=min(filter(None, lengths), default=None))
        if (refusal := other.info.refuses_images) and not info.refuses_images:
            info = replace(info, refuses_images=f"as the {option}, {refusal}")
        if option == "reference_model":
            other.planner = model.planner
    starting = StartingWeights(model) if config.uses_reference else None
    reference = others.get("reference_model", starting)
    learner, sampler = learner_class(model, reference, config), model.sampler
    return Backend(info, model, reference, sampler, learner, model.planner, others.get("teacher"))


def _classes(name: str) -> list[Any]:
    return [resolve_name(f"{__name__}.{path}") for path in REGISTRY[name]]


def _reference_spec(config: Config) -> ModelSpec | None:
    """Return the spec of a separate reference model, or None if the run has none."""
    if (source := config.reference_model) is None:
        return None
    if source is config.model and not isinstance(source, str):
        raise UsageError("reference_model is the model that trains. Leave it unset, or copy it.")
    quantization = config.quantization if isinstance(source, str) else "none"
    return ModelSpec.replace(config, model=source, adapter=None, quantization=quantization)


def _on_best_framework(spec: ModelSpec, others: Sequence[Any], load: Callable[[str], T]) -> T:
    """Call `load` with the name of the framework that `spec.backend` means, and return its result.

    `others` are the reference and the teacher, which have to run on the same framework. With
    backend=auto, a model that MLX cannot run goes to PyTorch, with a warning.
    """
    if spec.model is None:
        raise UsageError("There is no model. Give model: a Hub name or a folder.")
    if spec.backend == "jax":
        check_environment()
        return load("jax")
    is_named = isinstance(spec.model, str) and all(isinstance(m, str | None) for m in others)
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
    """Load a reward model, whose score is its one output or else the probability of `label`."""
    from groupwise.backends.pytorch.classifier import TorchClassifier

    return TorchClassifier(name, label, options)


def count_gpus() -> int:
    """Return the number of CUDA devices that this process may use."""
    from groupwise.backends.pytorch.device import count_gpus

    return count_gpus()
