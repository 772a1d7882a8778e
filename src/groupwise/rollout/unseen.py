"""Find the parts of a problem that never reach the model."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from groupwise.config import Config
from groupwise.config.spec import has_users_code
from groupwise.data.ambiguity import refuse
from groupwise.data.choices import CHOICE_COLUMNS, choices_of
from groupwise.data.columns import HIDDEN, IMAGE_COLUMNS, describe_columns, fold
from groupwise.data.images.markers import words_of
from groupwise.data.layouts import row_tools
from groupwise.data.messages import is_turn
from groupwise.data.order import fixed_subset
from groupwise.errors import UsageError
from groupwise.rollout.prompting import conversation, transcript
from groupwise.types import Problem

log = logging.getLogger(__name__)

SAMPLED = 64
"""How many problems are inspected from all over the data."""
FIRST_ROWS = 4096
"""These are inspected too, for a column that few rows fill."""
COMPARED_CHARACTERS = 40
_PROBLEM_COLUMNS = {
    *("article", "background", "body", "context", "contexts", "document", "documents", "evidence"),
    *("facts", "hypothesis", "image", "images", "input", "instruction", "paragraph", "paragraphs"),
    *("passage", "premise", "question", "schema", "sentence", "sql_context", "starter_code"),
    *("story", "table", "text", "tools", "endings", "option_a", *CHOICE_COLUMNS),
}


def check_unseen(
    problems: Sequence[Problem], spec: Config, render: Callable[[Problem], str] | None = None
) -> None:
    """Refuse problems if most prompts omit a column such as `context`, or lose their tool calls.

    The user's own rewards get every column, and may be meant to know more than the model does. With
    those, or with tools, an omitted column is only a warning. `render` returns the text that the
    model reads. Without it, tool calls are not checked.
    """
    sampled = fixed_subset(problems, SAMPLED)
    inspected = [*islice(problems, FIRST_ROWS), *sampled]
    if not spec.hands_over_rows:
        _refuse_bare_images(inspected, spec)
    if names := _unseen_columns(inspected, spec):
        template = "".join(f"{{{name}}}\n\n" for name in names)
        template += spec.prompt_template or "{prompt}"
        message = (
            f"The model would never see the column{'s' * (len(names) > 1)} "
            f"{', '.join(map(repr, names))}, though such text is usually part of the problem. Set "
            f"prompt_template: {json.dumps(template, ensure_ascii=False)}. Or, to hide it on "
            f"purpose, add {','.join(f'{HIDDEN}{fold(name)}={name}' for name in names)} to columns."
        )
        if has_users_code(spec):
            log.warning("%s", message)
        else:
            refuse("unseen column", message)
    if render and any(_loses_tool_calls(problem, render) for problem in sampled):
        refuse(
            "unseen calls",
            "The chat template leaves out the messages' tool_calls, so the model would see only "
            "their results. Give a chat_template that writes them.",
        )


def _refuse_bare_images(problems: Sequence[Problem], spec: Config) -> None:
    for problem in (problem for problem in problems if problem.images):
        if not words_of(transcript(conversation(problem, spec), "raw")).strip():
            own = [name for name in describe_columns(problem.columns) if name not in spec.columns]
            raise UsageError(
                f"{problem.where} has an image, but no question; its columns are: "
                f"{', '.join(own or spec.columns)}. Name the question's column, as in --columns "
                'prompt=NAME, or ask it of every row, as in --prompt-template "{image}Your '
                'question".'
            )


def _unseen_columns(problems: Sequence[Problem], spec: Config) -> list[str]:
    """Return the columns whose text is missing from most of the prompts that have any."""
    if spec.hands_over_rows:
        return []
    # A column to which the user has given a name is used as they see fit.
    suspects = _PROBLEM_COLUMNS - {fold(n.partition(".")[0]) for n in spec.columns.values()}
    if "code_tests" in spec.rewards:
        suspects -= {"input"}
    present, unseen = Counter[str](), Counter[str]()
    for problem in problems:
        for name, value in problem.columns.items():
            value = value.get("messages", value) if isinstance(value, dict) else value
            if isinstance(value, list) and value and all(map(is_turn, value)):
                value = [turn.get("content") for turn in value]
            if fold(name) in suspects and (text := max(_texts(value), key=len, default="")):
                present[name] += 1
                unseen[name] += not _is_shown(problem, fold(name), text, spec)
    return [name for name, count in unseen.items() if 2 * count > present[name]]


def _is_shown(problem: Problem, column: str, text: str, spec: Config) -> bool:
    if column in CHOICE_COLUMNS and choices_of(problem.columns):
        return True
    if column in IMAGE_COLUMNS and problem.images:  # The other of the two has the images.
        return True
    if column == "tools" and row_tools(problem.columns):
        return True
    asked = _squeezed(problem.asked or problem.messages[-1]["content"])
    if column == "text" and asked and asked in text:  # The whole example, formatted for training.
        return True
    return text[:COMPARED_CHARACTERS] in _squeezed(transcript(conversation(problem, spec), "raw"))


def _loses_tool_calls(problem: Problem, render: Callable[[Problem], str]) -> bool:
    if not any(message.get("tool_calls") for message in problem.messages):
        return False
    bare = [{"role": m["role"], "content": m["content"]} for m in problem.messages]
    return render(Problem(bare)) == render(Problem(problem.messages))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
    elif isinstance(value, str | bytes):
        yield _squeezed(str(value))


def _squeezed(text: str) -> str:
    return " ".join(words_of(text).split())
