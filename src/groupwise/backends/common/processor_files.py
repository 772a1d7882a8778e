"""The files that tell other programs how a saved model takes an image."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_WHOLE, _IMAGES = "processor_config.json", "preprocessor_config.json"
# Not chat_template.json, which a processor would read in place of the saved chat template.
_FILES = (_WHOLE, _IMAGES, "video_preprocessor_config.json")


def save_processor(folder: Path, base: Any, changes: Mapping[str, Any]) -> None:
    """Copy a named or a loaded model's processor files, with `changes` to its image settings."""
    from transformers.utils import cached_file  # Takes a second to import.

    source = base if isinstance(base, str) else getattr(base, "name_or_path", None)
    for name in _FILES if source else ():
        if not (path := cached_file(source, name, _raise_exceptions_for_missing_entries=False)):
            continue
        settings = json.loads(Path(path).read_text("utf-8"))
        settings.pop("chat_template", None)
        if name == _IMAGES:
            settings |= changes
        elif name == _WHOLE and "image_processor" in settings:  # These take precedence.
            settings["image_processor"] |= changes
        (folder / name).write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
