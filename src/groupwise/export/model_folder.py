"""What a model's or an adapter's folder needs beside its weights, for other programs to run it."""

import json
from pathlib import Path
from typing import Any

from groupwise.backends.common.model_config import complete_model, stop_ids
from groupwise.backends.common.processor_files import save_processor
from groupwise.errors import UsageError, hub_fault
from groupwise.export.prompting import Prompting
from groupwise.export.source import Source
from groupwise.runs.generation_config import as_evaluated, with_tokens, write_generation_config
from groupwise.runs.manifest import write_manifest


def read_architecture(name: str) -> dict[str, Any]:
    """A model's config.json, with transformers' defaults filled in."""
    from transformers import AutoConfig  # Takes seconds to import.

    try:
        return dict(AutoConfig.from_pretrained(name, trust_remote_code=False).to_dict())
    except (OSError, ValueError) as error:
        remedy = "Give a run, or the folder or Hub name of a causal language model."
        raise UsageError(f"Cannot load the model {name}: {hub_fault(error, remedy)}") from error


def transformers_class(model: str) -> str:
    """Return the name of the class that loads a whole checkpoint, with any vision model."""
    from transformers import AutoConfig  # Takes seconds to import.

    from groupwise.backends.pytorch.model.multimodal import auto_class

    return str(auto_class(AutoConfig.from_pretrained(model, trust_remote_code=False)).__name__)


def generation_settings(source: Source, prompting: Prompting) -> dict[str, Any]:
    """Return the contents of generation_config.json.

    A run's weights decode as they were evaluated. Any others keep the settings that they came with.
    """
    spec = source.spec
    architecture = read_architecture(spec.model)
    of_model = _shipped_settings(spec.model)
    shipped = (_shipped_settings(spec.adapter) if spec.adapter else None) or of_model
    configs = shipped, of_model, architecture, architecture.get("text_config") or {}
    first, *others = (config.get("eos_token_id") for config in configs)
    ends = stop_ids(first, prompting.stop_ids, *others)
    if source.recipe:
        return with_tokens(as_evaluated(source.recipe), prompting.tokenizer, ends)
    shipped.pop("_from_model_config", None)  # Or transformers might derive it afresh.
    return with_tokens({"max_new_tokens": spec.answer_budget} | shipped, prompting.tokenizer, ends)


def _shipped_settings(name: str) -> dict[str, Any]:
    from transformers import GenerationConfig  # Takes seconds to import.

    try:
        return dict(GenerationConfig.from_pretrained(name).to_diff_dict())
    except OSError:  # The file is optional, and transformers goes on without it too.
        return {}


def furnish_adapter(folder: Path, prompting: Prompting, generation: dict[str, Any]) -> None:
    prompting.save_tokenizer(folder)
    write_manifest(prompting.spec, folder)
    write_generation_config(generation, folder)
    if prompting.image_marker:
        save_processor(folder, prompting.spec.model, prompting.renderer.images.changed_settings)


def furnish_model(folder: Path, prompting: Prompting, generation: dict[str, Any]) -> None:
    prompting.save_tokenizer(folder)
    write_manifest(prompting.spec.replace(quantization="none"), folder)
    write_generation_config(generation, folder)
    complete_model(folder, prompting.spec.model, prompting.renderer.images.changed_settings)


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text("utf-8")))


def write_json(value: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")
