"""transformers' own models on JAX, through torchax: for TPUs, and whatever else JAX runs on."""

from importlib import import_module
from importlib.metadata import version

from groupwise.errors import UsageError, first_line, require


def check_environment() -> None:
    require("jax", "optax", "torchax", extra="jax", purpose="The JAX back end")
    try:
        import_module("torchax")
    except (AttributeError, ImportError, RuntimeError) as error:
        raise UsageError(
            f"torchax {version('torchax')} does not work with torch {version('torch')}: "
            f"{first_line(error)}. Install Groupwise's jax extra in an environment of its own, as "
            "`make install-jax` does."
        ) from error
