"""A reference model other than the policy, which a second back end holds."""

from groupwise.config import Config
from groupwise.errors import UsageError


def reference_config(config: Config) -> Config | None:
    """What loads the separate reference, if there is one."""
    source = config.reference_model
    if source is None:
        return None
    if source is config.model and not isinstance(source, str):
        raise UsageError("reference_model is the model that trains. Leave it unset, or copy it.")
    loaded = {} if isinstance(source, str) else {"quantization": "none"}
    return config.replace(model=source, adapter=None, **loaded)


def check_reference(its_vocabulary: int, policy_vocabulary: int) -> None:
    if its_vocabulary < policy_vocabulary:
        raise UsageError(
            f"reference_model has {its_vocabulary:,} tokens, but the model can write "
            f"{policy_vocabulary:,}. Give a reference with the model's vocabulary."
        )
