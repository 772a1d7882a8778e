"""A model's config.json, where its readers disagree."""

import json
from pathlib import Path
from typing import Any


def older_terms(config: dict[str, Any]) -> dict[str, Any]:
    """What transformers 5 has renamed. mlx-lm and transformers 4 would silently take defaults."""
    rope, older = config.get("rope_parameters") or {}, {}
    if config["model_type"] == "gemma3_text" and rope:
        older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        if "full_attention" in (kinds := config.get("layer_types", ())):
            older["sliding_window_pattern"] = kinds.index("full_attention") + 1
    rope = rope.get("full_attention", rope)
    older |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = {name: rope[name] for name in rope if name not in older}
    return older


def add_older_terms(folder: Path) -> None:
    """If the folder holds a whole model, have every program read it alike."""
    if (path := folder / "config.json").exists():
        config = json.loads(path.read_text("utf-8"))
        path.write_text(json.dumps(config | older_terms(config), indent=2) + "\n", "utf-8")
