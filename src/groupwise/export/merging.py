"""`groupwise merge`: check that models can be averaged, and write the average as a model."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from groupwise.errors import UsageError, hub_fault
from groupwise.export.card import merge_card
from groupwise.export.destination import Destination
from groupwise.export.model_folder import (
    furnish_model,
    generation_settings,
    read_architecture,
    transformers_class,
    write_json,
)
from groupwise.export.prompting import Prompting
from groupwise.export.source import Source, find_source
from groupwise.export.usage import QUESTION, Usage
from groupwise.runs import lineage
from groupwise.runs.display import Display

_INCIDENTAL = (
    *("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"),
    *("_token_id", "dropout", "pdrop", "initializer_range", "max_position_embeddings"),
)
"""Ends of the names of settings that do not change what a weight means."""


def merge(
    names: Sequence[str], weights: Sequence[float], output: Path, dtype: str, display: Display
) -> None:
    """An adapter stands for its base with its change added, so changes are what is averaged."""
    shares = _shares(weights, len(names))
    destination = Destination(output)
    if destination.is_file:
        raise UsageError("merge writes a folder. `groupwise export` makes a GGUF file of that.")
    with destination.drafting() as (draft, scratch):
        display.phase("Comparing the models")
        sources = [find_source(name) for name in names]
        architecture = _shared_architecture(names, sources)
        prompting, notes = _shared_prompting(names, sources)
        sources = [source.unpacked(scratch / str(index)) for index, source in enumerate(sources)]

        from groupwise.backends.pytorch.merging import StoredModel, save_sum  # Takes seconds.

        folders = [_download(source.spec.model) for source in sources]
        adapters = [Path(each.spec.adapter) if each.spec.adapter else None for each in sources]
        models = list(map(StoredModel, names, folders, adapters))
        _refuse_differences("tensors", names, [model.shapes for model in models])

        display.phase("Merging")
        save_sum(models, shares, draft, dtype)
        write_json(architecture | {"dtype": dtype}, draft / "config.json")
        generation = generation_settings(sources[0], prompting)
        furnish_model(draft, prompting, generation)

        parts = [f"{share:.4g} x {s.line.name}" for share, s in zip(shares, sources, strict=True)]
        line = lineage.combined(f"the merge {' + '.join(parts)}", (s.line for s in sources))
        lineage.save_public(line, draft)
        question = sources[0].column_template or QUESTION
        usage = Usage(generation, prompting.stop_strings, question, sources[0].image_place)
        example = usage.transformers(transformers_class(sources[0].spec.model))
        (draft / destination.card).write_text(merge_card(line, parts, example, notes), "utf-8")
    terms = " + ".join(f"{share:.4g} x {name}" for share, name in zip(shares, names, strict=True))
    display.facts(Merged=terms)
    for note in notes:
        display.say(f"Note    {note}", "yellow")
    display.facts(Wrote=f"{output} ({dtype})")


def _shares(weights: Sequence[float], count: int) -> list[float]:
    if len(weights) != count:
        raise UsageError(f"--weights has {len(weights)} for {count} models. Give one for each.")
    if not 1e-9 < (total := sum(weights)) < math.inf:
        raise UsageError(f"--weights add up to {total:g}. Give numbers that add up to 1.")
    return [weight / total for weight in weights]


def _shared_architecture(names: Sequence[str], sources: Sequence[Source]) -> dict[str, Any]:
    configs = [read_architecture(source.spec.model) for source in sources]
    for name, source, config in zip(names, sources, configs, strict=True):
        if source.spec.quantization != "none" or {"quantization", "quantization_config"} & {
            key for key, value in config.items() if value
        }:
            raise UsageError(
                f"{name} is quantised, or was trained on a quantised base. Merge what `groupwise "
                "export --format merged` makes of it."
            )
    # A key that only some have is a note of their publisher's: transformers fills in its own.
    shared = [key for key in configs[0] if all(key in config for config in configs)]
    keys = ["model_type", *(key for key in shared if not key.endswith(_INCIDENTAL))]
    _refuse_differences("architecture", names, [{k: config[k] for k in keys} for config in configs])
    return {key: value for key, value in configs[0].items() if key != "_name_or_path"}


def _shared_prompting(
    names: Sequence[str], sources: Sequence[Source]
) -> tuple[Prompting, list[str]]:
    """Return the first model's prompt, which the merge takes, and the notes on it."""
    first, notes = Prompting(sources[0].spec), list(sources[0].notes)
    for name, source in zip(names[1:], sources[1:], strict=True):
        other = Prompting(source.spec)
        vocabularies = [first.tokenizer.get_vocab(), other.tokenizer.get_vocab()]
        _refuse_differences("vocabulary", [names[0], name], vocabularies)
        has_same_images = other.spec.max_image_size == first.spec.max_image_size
        if other.example_ids != first.example_ids or not has_same_images:
            other_name, first_name = map(lineage.public_name, (name, names[0]))
            what = "prompt" if has_same_images else "max_image_size"
            notes.append(
                f"{other_name} has another {what} than {first_name}. The merge takes the first "
                "model's."
            )
    return first, notes


def _refuse_differences(
    what: str, names: Sequence[str], facts: Sequence[Mapping[str, Any]]
) -> None:
    for name, theirs in zip(names[1:], facts[1:], strict=True):
        for key in (*facts[0], *theirs):
            if (one := facts[0].get(key, "missing")) != (other := theirs.get(key, "missing")):
                raise UsageError(
                    f"{names[0]} and {name} differ in {what}: {key!r} is {one} in the first and "
                    f"{other} in the second. Merge only models that come from the same base."
                )


def _download(name: str) -> Path:
    """The folder of a model's files."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=["model*.safetensors*", "*config.json"]))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot fetch {name}: {hub_fault(error, 'Give its folder.')}") from error
