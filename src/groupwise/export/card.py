"""Model cards. They are made to be published, so they hold no path, server or row of data."""

import json
import re
from collections.abc import Sequence
from typing import Any

import yaml

from groupwise import __version__
from groupwise.config import Config, Trait, choices, options_with
from groupwise.errors import printable
from groupwise.export.source import Source
from groupwise.runs.lineage import Lineage, Link, public_name
from groupwise.types import ResponseFormat

_PLACES = (*options_with(Trait.PATH), "rewards")
_DATA = {"sft_data": "Demonstrations", "data": "Data", "eval_data": "Held-out data"}
_MARKUP = re.compile(r"[\\`*\[\]<&~$]|(?<!\w)_|_(?!\w)")


def export_card(
    source: Source,
    *,
    doubts: Sequence[str],
    contents: str,
    usage: tuple[str, str],
    notes: Sequence[str],
    check: str,
) -> str:
    """`doubts` say why the export may not score as the run's weights did."""
    language, code = usage
    sections = [
        _front_matter(source),
        "# A model exported by Groupwise",
        _text(" ".join([headline(source), *doubts])),
        _text(f"This is {source.title}. Format: {contents}."),
        "## Use",
        "Run this in the export's folder. The chat template supplies training's prompt.",
        _block(code, language),
        *map(_text, notes),
        *_response_format(source.spec.response_format),
        *_training(source.line),
        f"## This export\n\n{_text(check)}",
    ]
    if source.recipe:
        recipe = yaml.safe_dump(_recipe(source.recipe), sort_keys=False, allow_unicode=True)
        sections += [
            "## Recipe",
            f"The options that differ from the defaults of Groupwise {__version__}, with paths cut "
            "to their last part.",
            _block(recipe, "yaml"),
        ]
    return "\n\n".join(sections) + "\n"


def merge_card(
    line: Lineage, terms: Sequence[str], usage: tuple[str, str], notes: Sequence[str]
) -> str:
    """`terms` has each model with its share."""
    language, code = usage
    sections = [
        "---\ntags:\n- groupwise\n- merge\n---",
        "# A model merged by Groupwise",
        _text(" ".join(["The merge has not been evaluated.", *_earlier_losses(line.links)])),
        "Each weight is this sum over the models:",
        _block("\n".join(terms)),
        "## Use",
        "Run this in the model's folder.",
        _block(code, language),
        *map(_text, notes),
        *_training(line),
    ]
    return "\n\n".join(sections) + "\n"


def headline(source: Source) -> str:
    """Return the verdict on these very weights, and every significant loss in their line."""
    scorecard, links = source.scorecard, source.line.links
    earlier = links[:-1] if source.run else links
    sentences = [scorecard.verdict]
    if earlier and scorecard.scores:
        sentences.append(f"That is against {links[-1].start}, which was already trained.")
    return " ".join([*sentences, *_earlier_losses(earlier)])


def _response_format(response_format: ResponseFormat | None) -> list[str]:
    if not response_format:
        return []
    kind = "one of these" if isinstance(response_format, list) else "JSON of this schema"
    text = json.dumps(response_format, indent=2, ensure_ascii=False)
    return ["## Response format", f"Constrain each reply to {kind}.", _block(text, "json")]


def _earlier_losses(links: Sequence[Link]) -> list[str]:
    return [
        f"Earlier, at {link.name}: {loss}"
        for link in links
        for loss in [*[link.scorecard.verdict] * link.scorecard.is_worse, *link.scorecard.losses]
    ]


def _training(line: Lineage) -> list[str]:
    """Return a section for each run in the line, from the oldest."""
    sections = []
    for link in line.links:
        facts = [
            f"Started from: {link.start}",
            *(f"{label}: {link.data[key]}" for key, label in _DATA.items() if key in link.data),
            f"Verdict: {link.scorecard.verdict}",
            *link.scorecard.scores,
        ]
        sections.append(f"### {_text(link.name[0].upper() + link.name[1:])}")
        sections.append("\n".join(f"- {_text(fact)}" for fact in facts))
    opening = "Each run's scores are of its own weights at that step, before any export or merge."
    return ["## Training", opening, *sections] if sections else []


def _front_matter(source: Source) -> str:
    facts: dict[str, Any] = {"tags": ["groupwise", *_methods(source.recipe)]}
    if source.image_place:
        facts["pipeline_tag"] = "image-text-to-text"
    if source.start and (base := source.start.model) == public_name(base):
        facts["base_model"] = base
    return f"---\n{yaml.safe_dump(facts)}---"


def _methods(recipe: Config | None) -> list[str]:
    if recipe is None:
        return []
    used = {"sft": recipe.has_warm_up, "grpo": recipe.steps, "distillation": recipe.teacher}
    return [name for name, is_used in used.items() if is_used]


def _recipe(config: Config) -> dict[str, Any]:
    defaults = dict(Config(algorithm=config.algorithm)) | {"algorithm": None}
    return {
        name: _public(value) if name in _PLACES else value
        for name, value in config
        if value != defaults[name] and _is_public(name, value)
    }


def _is_public(name: str, value: Any) -> bool:
    """Text may hold anything, so an option has to be marked before its text is shown."""
    is_marked = name in (*options_with(Trait.PUBLIC), *options_with(Trait.EXPORTED))
    return (
        is_marked
        or isinstance(value, int | float | None)
        or bool(choices(Config.model_fields[name]))
    )


def _public(place: Any) -> Any:
    if isinstance(place, list):
        return list(map(_public, place))
    return public_name(place) if isinstance(place, str) else place


def _text(text: str) -> str:
    """Return one line of Markdown, in which no name can make a tag, an image or a formula."""
    return _MARKUP.sub(r"\\\g<0>", printable(text).replace("\n", " "))


def _block(text: str, language: str = "text") -> str:
    """A fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"
