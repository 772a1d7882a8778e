"""groupwise.json, by which Groupwise runs an export as it would the run that it came from."""

import json
from pathlib import Path
from typing import Any

from groupwise.backends.common.adapters import CONFIG
from groupwise.config import ModelSpec, Trait, options_with
from groupwise.config.backends import capabilities
from groupwise.errors import UsageError, first_line
from groupwise.runs.folder import to_json

NAME = "groupwise.json"
FORMAT_VERSION = 1

CARRIED = options_with(Trait.EXPORTED)


def quantizes_without_pytorch(spec: ModelSpec) -> bool:
    """Return whether only the spec's own back end can reproduce its quantised weights."""
    return spec.quantization != "none" and not capabilities(spec.backend).loads_with_pytorch


def write_manifest(spec: ModelSpec, folder: Path) -> None:
    if not quantizes_without_pytorch(spec):  # The back end decides only the rounding.
        spec = spec.replace(backend="auto")
    options = {name: getattr(spec, name) for name in spec.differing(*CARRIED)}
    manifest = {"format_version": FORMAT_VERSION, "options": options}
    (folder / NAME).write_text(to_json(manifest, indent=2) + "\n", "utf-8")


def folder_spec(folder: Path, base: str | None = None) -> ModelSpec:
    """What loads the model or the adapter in a folder, with its manifest's options if any."""
    options: dict[str, Any] = {"model": folder}
    try:
        if (folder / NAME).exists():
            manifest = json.loads((folder / NAME).read_text("utf-8"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise ValueError("it is from a newer Groupwise")
            options |= {k: v for k, v in manifest["options"].items() if k in CARRIED}
            if isinstance(options.get("response_format"), str):
                raise ValueError("its response_format names a file, which an export may not do")
        if (folder / CONFIG).exists():
            adapter = json.loads((folder / CONFIG).read_text("utf-8"))
            base = base or adapter.get("base_model_name_or_path") or adapter.get("model")
            if not base:
                raise ValueError(f"its {CONFIG} names no base model")
            tokenizer = folder if (folder / "tokenizer_config.json").exists() else None
            options |= {"model": base, "adapter": folder, "tokenizer": tokenizer}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"Cannot read {folder}: {first_line(error).rstrip('.')}. Repair or export it again."
        ) from error
    return ModelSpec(**options)
