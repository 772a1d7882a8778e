"""Load a model's tokenizer, and see that another model shares its vocabulary."""

import logging
from pathlib import Path
from typing import Any

from groupwise.config import ModelOptions
from groupwise.errors import UsageError, hub_fault

log = logging.getLogger(__name__)


def load_tokenizer(options: ModelOptions) -> Any:
    from transformers import AutoTokenizer  # Takes seconds to import.

    source = options.tokenizer
    if source is None:
        if (model := options.model) is None:
            raise UsageError("There is no model. Give model: a Hub name or a folder.")
        source = model if isinstance(model, str) else getattr(model, "name_or_path", None)
        if not source:
            raise UsageError("This model does not say where its tokenizer is. Give tokenizer too.")
    if not isinstance(source, str):
        return source
    if source.endswith(".gguf") or Path(source, "model.gguf").is_file():
        raise UsageError(
            f"{source} is GGUF, which only a server runs. Start llama-server on it, and give "
            "`groupwise eval` its --url."
        )
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        fault = hub_fault(error, "Check the model's name or folder, or give tokenizer.")
        raise UsageError(f"Cannot load a tokenizer from {source}: {fault}") from error
    # Without its files, transformers builds an empty tokenizer of the model's class.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{source} has no tokenizer files. Give tokenizer.")
    return tokenizer


def check_vocabulary(tokenizer: Any, other: ModelOptions, option: str) -> None:
    """Refuse a reference or a teacher to which the policy's token ids mean other text."""
    try:
        theirs = load_tokenizer(other).get_vocab()
    except UsageError as error:
        if isinstance(other.model, str):
            raise UsageError(
                f"{option} {other.model} has no tokenizer, so nothing shows that it shares the "
                f"model's vocabulary. Check its name, or save its tokenizer beside it. {error}"
            ) from error
        log.warning("%s has no tokenizer, so it is taken to share the model's.", option)
        return
    if differing := [text for text, i in tokenizer.get_vocab().items() if theirs.get(text) != i]:
        name = f" {other.model}" if isinstance(other.model, str) else ""
        raise UsageError(
            f"{option}{name}'s vocabulary differs from the model's in {len(differing):,} tokens, "
            f"such as {min(differing)!r}. Give one with the same tokenizer."
        )
