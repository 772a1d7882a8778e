"""Take the images of a `datasets` data set as the files that it stores, without decoding them."""

from collections.abc import Iterator, Mapping
from typing import Any

from groupwise.data.columns import HIDDEN, IMAGE_COLUMNS, fold
from groupwise.data.images.image_reader import TURN_COLUMNS

BATCH_ROWS = 16


def undecoded_rows(rows: Any, mapping: Mapping[str, str]) -> Any:
    """Return the rows, with {bytes, path} for each image that the model is to see.

    `mapping` is the `columns` option. Rows of another kind, or under a transform, are unchanged.
    """
    view = getattr(rows, "format", None)
    if not (hasattr(rows, "with_format") and isinstance(view, dict) and view["type"] is None):
        return rows
    usual = {*IMAGE_COLUMNS, *TURN_COLUMNS}
    read = {fold(theirs.partition(".")[0]) for ours, theirs in mapping.items() if ours in usual}
    read |= {name for name in usual if f"{HIDDEN}{name}" not in mapping}
    names = list(rows.features) if view["output_all_columns"] else view["columns"]
    raw = {name for name in names if fold(name) in read and _has_images(rows.features[name])}
    return _rows(rows, names, raw) if raw else rows


def _rows(dataset: Any, names: list[str], raw: set[str]) -> Iterator[dict[str, Any]]:
    others = type(dataset.features)({n: dataset.features[n] for n in names if n not in raw})
    for batch in dataset.with_format("arrow", columns=names).iter(BATCH_ROWS):
        for row in batch.to_pylist():
            yield row | others.decode_example({name: row[name] for name in others})


def _has_images(feature: Any) -> bool:
    if isinstance(feature, dict | list):
        return any(map(_has_images, feature.values() if isinstance(feature, dict) else feature))
    inner = getattr(feature, "feature", None)
    return getattr(feature, "_type", None) == "Image" if inner is None else _has_images(inner)
