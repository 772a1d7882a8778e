"""groupwise.json, by which Groupwise runs an export as it would the run that it came from."""

import json
from pathlib import Path
from typing import Any

from groupwise.backends.common.adapters import CONFIG
from groupwise.config import Config, PromptOptions, TagOptions
from groupwise.errors import UsageError, first_line
from groupwise.runs.folder import to_json

NAME = "groupwise.json"
FORMAT_VERSION = 1

CARRIED = (
    *PromptOptions.model_fields,
    *TagOptions.model_fields,
    *("stop", "temperature", "top_k", "top_p", "quantization", "backend"),
    *("max_completion_length", "eval_max_completion_length"),
)
"""None of them names code or a server, since an export may come from anyone."""


def write_manifest(config: Config, folder: Path) -> None:
    if config.backend != "mlx" or config.quantization == "none":  # It decides only the rounding.
        config = config.replace(backend="auto")
    options = {name: getattr(config, name) for name in config.differing(*CARRIED)}
    manifest = {"format_version": FORMAT_VERSION, "options": options}
    (folder / NAME).write_text(to_json(manifest, indent=2) + "\n", "utf-8")


def is_export(name: str | None) -> bool:
    return name is not None and (Path(name).expanduser() / NAME).is_file()


def folder_config(folder: Path, base: str | None = None) -> Config:
    """What loads the model or the adapter in a folder, with its manifest's options if any."""
    options: dict[str, Any] = {"model": folder}
    try:
        if (folder / NAME).exists():
            manifest = json.loads((folder / NAME).read_text("utf-8"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise ValueError("it is from a newer Groupwise")
            options |= {k: v for k, v in manifest["options"].items() if k in CARRIED}
        if (folder / CONFIG).exists():
            said = json.loads((folder / CONFIG).read_text("utf-8"))
            base = base or said.get("base_model_name_or_path") or said.get("model")
            if not base:
                raise ValueError(f"its {CONFIG} names no base model")
            tokenizer = folder if (folder / "tokenizer_config.json").exists() else None
            options |= {"model": base, "adapter": folder, "tokenizer": tokenizer}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"Cannot read {folder}: {first_line(error).rstrip('.')}. Repair or export it again."
        ) from error
    return Config(**options)
