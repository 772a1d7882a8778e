"""Rows from reasoning-gym's generators."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from groupwise.config.values import pairs
from groupwise.errors import UsageError, first_line, require, suggestion

TRAIN_ROWS, HELD_OUT_ROWS = 2000, 200
SEEDS = {"train": 10**9, "test": 0}
"""Item i takes its seed plus i, so seeds that lie close together give the same problems."""


def generate(text: str) -> dict[str, Iterator[dict[str, Any]]]:
    """`text` is a task's name and any settings, as in chain_sum,min_terms=3,size=5000."""
    require("reasoning_gym", extra="reasoning-gym", purpose="data=reasoning-gym:NAME")
    from reasoning_gym.factory import DATASETS, create_dataset  # Takes seconds to import.

    name, _, given = text.partition(",")
    if name not in DATASETS:
        raise UsageError(f"reasoning-gym has no task {name!r}.{suggestion(name, DATASETS)}")
    try:
        settings = {key: yaml.safe_load(value) for key, value in pairs(given).items()}
        sizes = {"train": settings.pop("size", TRAIN_ROWS), "test": HELD_OUT_ROWS}
        made = {k: create_dataset(name, size=sizes[k], seed=SEEDS[k], **settings) for k in SEEDS}
    except (AssertionError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UsageError(
            f"{name} cannot have the settings {given!r}: {first_line(error)}"
        ) from error
    held_out = list(made["test"])
    asked = {item["question"] for item in held_out}

    def row(item: dict[str, Any]) -> dict[str, Any]:
        entry = json.dumps({"task": name, "settings": settings, "item": item}, default=str)
        return {"question": item["question"], "answer": item["answer"], "reasoning_gym": entry}

    return {
        "train": (row(item) for item in made["train"] if item["question"] not in asked),
        "test": map(row, held_out),
    }
