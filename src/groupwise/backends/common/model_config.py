"""A model's config.json, where its readers disagree."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from groupwise.backends.common.processor_files import save_processor


def with_older_terms(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the former names of the keys that transformers 5 has renamed.

    Without them, mlx-lm and transformers 4 would silently use their defaults.
    """
    if text := config.get("text_config"):
        return config | {"text_config": with_older_terms(text)}
    kind, older = config.get("model_type", ""), {}
    rope, layers = config.get("rope_parameters") or {}, config.get("layer_types") or ()
    period = layers.index("full_attention") + 1 if "full_attention" in layers else None
    if kind == "gemma3_text" and rope:
        older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        older["sliding_window_pattern"] = period
    if not kind.startswith("gemma4"):  # It never had the older terms, and would misread them.
        rope = rope.get("full_attention", rope)
    older |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if (scaling := rope.get("rope_type", "default")) != "default":
        older["rope_scaling"] = {name: rope[name] for name in rope if name not in older}
        older["rope_scaling"]["type"] = scaling
    if kind.startswith("qwen3"):
        older["num_experts"] = config.get("num_local_experts")
        older["full_attention_interval"] = period if "linear_attention" in layers else None
    if kind.startswith("lfm2"):
        older["block_dim"] = config["hidden_size"]
    if kind.startswith("gemma4") and "per_layer_config" in config:
        wider: dict[str, Any] = next(iter((config["per_layer_config"] or {}).values()), {})
        older["global_head_dim"] = wider.get("head_dim", config["head_dim"])
        older["num_global_key_value_heads"] = wider.get("num_key_value_heads")
    return config | {name: value for name, value in older.items() if value is not None}


def for_mlx(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config as mlx-lm needs it, to build the model that transformers would."""
    config = with_older_terms(config)
    if text := config.get("text_config"):
        config |= {"vocab_size": text["vocab_size"]} if "vocab_size" in text else {}
        if "tie_word_embeddings" in config:
            config["text_config"] = text | {"tie_word_embeddings": config["tie_word_embeddings"]}
    if config["model_type"] in ("qwen3_5_text", "qwen3_5_moe_text"):
        config["model_type"] = config["model_type"].removesuffix("_text")
    if has_long_rope(config):  # mlx-lm takes the factors for long texts at every length.
        short = {"long_factor": config["rope_scaling"]["short_factor"]}
        ropes = (name for name in ("rope_scaling", "rope_parameters") if config.get(name))
        config |= {name: config[name] | short for name in ropes}
    return config


def stop_ids(*ends: int | Sequence[int] | None) -> list[int]:
    """Return the distinct ids, in order, from the `eos_token_id` of each of a model's configs."""
    ids = (i for end in ends for i in ([end] if isinstance(end, int) else end or ()))
    return list(dict.fromkeys(ids))


def has_long_rope(config: dict[str, Any]) -> bool:
    return "short_factor" in (config.get("rope_scaling") or config.get("rope_parameters") or {})


def complete_model(folder: Path, base: Any, image_settings: Mapping[str, Any]) -> None:
    """Make a saved model readable by other programs: add older config keys and processor files.

    Those are `base`'s, with `image_settings`. A folder that holds only an adapter is left alone.
    """
    if not (path := folder / "config.json").exists():
        return
    config = json.loads(path.read_text("utf-8"))
    path.write_text(json.dumps(with_older_terms(config), indent=2) + "\n", "utf-8")
    if "text_config" in config:
        save_processor(folder, base, image_settings)
