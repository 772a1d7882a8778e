"""Read a row as a problem."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from groupwise.config import DataSpec, WarmUpOptions
from groupwise.data import choices, templates
from groupwise.data.ambiguity import AmbiguousData, refuse
from groupwise.data.answers import answer_field, with_gold
from groupwise.data.code_prompts import code_prompt
from groupwise.data.columns import (
    ANSWER_COLUMNS,
    LOOKAHEAD_ROWS,
    MISSING,
    PROMPT_COLUMNS,
    Resolved,
    Row,
    describe_columns,
    find_column,
    find_filled,
    fold,
    lookup,
)
from groupwise.data.demonstrations import is_attempt
from groupwise.data.images.image_reader import ImageReader
from groupwise.data.images.markers import (
    MARKER,
    at_marks,
    column_tags,
    standing_in,
    with_images_of,
    without_images_of,
    words_of,
)
from groupwise.data.images.payloads import Origin, is_picture, named_file
from groupwise.data.images.row_image import images_in
from groupwise.data.images.unseen_images import UnseenImages
from groupwise.data.labels import LabelCheck
from groupwise.data.layouts import Exchange, read_exchange, row_template_kwargs, row_tools
from groupwise.data.messages import refuse_media
from groupwise.data.store import batched
from groupwise.errors import UsageError
from groupwise.system.text import lost_backslash, with_backslashes
from groupwise.types import Message, Problem

log = logging.getLogger(__name__)

MOST_MENDED = 0.05
"""The share of a data set's rows in which lost backslashes are put back."""
_BACKSLASH = "backslash"
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKER = re.compile(r"(?:<s> ?)?(<[|\uff5c][^<>\s]+[|\uff5c]>|<start_of_turn>|<bos>|\[INST\])")


class ProblemReader:
    """Turns rows into problems. It gives each kind of warning once, however many rows earn it."""

    def __init__(self, options: DataSpec | None = None, origin: Origin | None = None) -> None:
        self._options = options = options or DataSpec()
        self._origin = origin or Origin()
        self._images = ImageReader(self._origin, options.columns)
        self._template = options.prompt_template or "{prompt}"
        self._fields = templates.fields(self._template)
        self._needs_prompt = "{prompt}" in self._template and not options.hands_over_rows
        # A column that the template names, or that an environment reads, is not shown again.
        self._ignored = {fold(name) for name in self._fields} & {"history", "system_prompt"}
        if options.environment is not None or "{prompt}" not in self._template:
            self._ignored |= {"instruction", "input", "query", "history"}
        elif "input" in map(fold, self._fields):
            self._ignored.add("input")
        self._system_columns = [n for n in ("system", "system_prompt") if n not in self._ignored]
        self._has_warm_up = isinstance(options, WarmUpOptions) and options.has_warm_up
        self._warned: set[str] = set()
        self._known_fields: set[str] = set()
        """The template's fields for which some row has a column. In other rows they are blank."""

    def problems(self, rows: Iterable[Row]) -> list[Problem]:
        return list(self.stream(rows))

    def stream(self, rows: Iterable[Row]) -> Iterator[Problem]:
        """Yield the problem in each row of a data set.

        Published data has a few rows whose LaTeX lost a backslash, and those are mended. Where many
        did, the file was typed that way, and has losses that cannot be seen, so it is refused.
        """
        count, damaged, first_fault = 0, 0, ""
        labels, unseen = LabelCheck(), UnseenImages(self._options, self._origin)
        for where, row in self._with_fields_known(self._images.rows(rows)):
            count += 1
            try:
                problem = self._problem(row, where, labels=labels)
            except AmbiguousData as error:
                if error.kind != _BACKSLASH:
                    raise
                damaged, first_fault = damaged + 1, first_fault or str(error)
                problem = self._problem(_mended(row), where)
            unseen.add(problem)
            yield problem
        labels.finish()
        unseen.finish(lambda message: self._warn(message, message))
        if damaged > MOST_MENDED * count:
            raise UsageError(first_fault)
        if damaged:
            log.warning(
                "Backslashes are put back in %d of %d rows. %s", damaged, count, first_fault
            )

    def _with_fields_known(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows, reading ahead for a template's column that only later ones have."""
        for batch in batched(rows, LOOKAHEAD_ROWS) if self._fields else [rows]:
            for name in self._fields:
                if any(lookup(row, name) is not MISSING for _, row in batch):
                    self._known_fields.add(name)
            yield from batch

    def problem(self, row: Any, where: str, *, needs_prompt: bool = True) -> Problem:
        """Return the problem in a row, which may be just a prompt: text or a list of messages.

        `where` is the row's place, for messages.
        """
        return self._problem(self._images.row(row, where), where, needs_prompt=needs_prompt)

    def _problem(
        self, row: Any, where: str, *, needs_prompt: bool = True, labels: LabelCheck | None = None
    ) -> Problem:
        """The row's images have been read. `labels` is told of a reply that would be used."""
        if isinstance(row, Problem):
            return row
        columns = dict(row) if isinstance(row, dict | Mapping) else {"prompt": row}
        refuse_media(columns, where)
        exchange = read_exchange(columns, where, ignored=self._ignored)
        row_tools(columns, where)
        row_template_kwargs(columns, where)
        answer, prompt = answer_field(columns), code_prompt(columns, exchange.prompt, self._fields)
        if (tags := column_tags(columns)) and not exchange.prompt:
            prompt = "".join(tags) + (prompt or "")
        if exchange.is_bad and not is_attempt(Problem("", columns=columns)):
            _refuse_bad_answer(answer, exchange, where)
        if labels and (self._has_warm_up or (answer is None and exchange.final)):
            labels.add(columns, exchange, where)
        answer = exchange.gold if answer is None else answer
        if not prompt or (isinstance(prompt, str) and prompt.isspace()):
            if needs_prompt and self._needs_prompt:
                if isinstance(find_column(columns, PROMPT_COLUMNS)[1], str) and len(columns) > 1:
                    raise UsageError(
                        f"{where} has no prompt: it is blank. Fill it in, or delete the row."
                    )
                raise UsageError(
                    f"{where} has no prompt; its columns are: "
                    f"{', '.join(describe_columns(columns))}. Put text or a list of messages in "
                    f"one of: {', '.join(PROMPT_COLUMNS)}. Or name your own column, as in "
                    f"--columns prompt=NAME.{self._hint_at_images(columns)}"
                )
            prompt = ""
        sole_text = (
            prompt if isinstance(prompt, str) else "" if prompt[1:] else prompt[0]["content"]
        )
        marker = _MARKER.match(sole_text)
        if tags and not marker and _MARKER.match(words_of(sole_text)):
            raise UsageError(
                f"{where} has an image, and a prompt that already holds a chat template. Mark the "
                f"image's place with {MARKER}, or give the prompt as plain text."
            )
        # A prompt that is already rendered holds the text of any system_prompt column.
        _, system = find_filled(columns, ("system",) if marker else self._system_columns)
        if not (system is None or isinstance(system, str)):
            raise UsageError(f"{where}: system must be text, not {type(system).__name__}.")
        problem = Problem(
            prompt, None, system or None, columns, marker=marker and marker[1], where=where
        )
        problem = with_gold(problem, answer)
        if options := choices.choices_of(columns):
            problem = self._with_choices(problem, options, answer, where)
        marks_images = MARKER in self._template and _has_image_place(problem)
        if self._fields or "{prompt}" not in self._template or marks_images:
            problem = self._with_template(problem, options, where)
        prompt = problem.prompt
        texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        answers = answer if isinstance(answer, list) else [answer]
        _, solution = find_column(columns, ("solution",))
        _check_text([*texts, *(problem.around or ()), system, *answers, solution], where)
        later = (turn["content"] for turn in exchange.reply)
        return _with_images(problem, "".join([*texts, *(problem.around or ()), *later]))

    def _hint_at_images(self, columns: Mapping[str, Any]) -> str:
        """Return advice for a row with no prompt, if one of its columns holds an image."""
        for name, cell in columns.items():
            if is_picture(cell) or named_file(cell, self._origin):
                return (
                    f" To ask one question of each image in {name!r}, add image={name} to columns, "
                    'and give --prompt-template "{image}Your question".'
                )
        return ""

    def _with_choices(
        self, problem: Problem, options: choices.Choices, answer: Any, where: str
    ) -> Problem:
        """Return the problem with its options listed in the prompt, and a letter as its answer."""
        asked = problem.messages[-1]
        is_field = any(fold(name) in choices.CHOICE_COLUMNS for name in self._fields)
        is_listed = choices.are_shown(options, asked["content"])
        if not (is_field or is_listed or problem.marker) and asked["role"] == "user":
            text = f"{asked['content']}\n{choices.listed(options)}"
            turns: list[Message] = [*problem.messages[:-1], asked | {"content": text}]
            problem = replace(problem, prompt=text if isinstance(problem.prompt, str) else turns)
        if problem.answer is None:
            return problem
        _, written = find_filled(problem.columns, (*ANSWER_COLUMNS, "answerkey"))
        if is_listed and not isinstance(answer, int) and not isinstance(written, Resolved):
            return problem
        letter = choices.letter_of(answer, options) or choices.letter_of(problem.answer, options)
        if letter is None:
            if not choices.are_several(problem.answer, options):
                refuse(
                    "no choice",
                    f"{where}: the answer {answer!r:.40} is none of the choices "
                    f"{', '.join(options)}. Write its letter, or leave it blank.",
                )
            return problem
        return replace(problem, answer=letter, also=(options[letter],))

    def _with_template(
        self, problem: Problem, options: choices.Choices | None, where: str
    ) -> Problem:
        """Return the problem with `prompt_template` filled in from its columns."""
        texts = templates.values(self._template, problem.columns)
        for name in self._fields:
            if options and fold(name) in choices.CHOICE_COLUMNS:
                texts[name] = choices.listed(options)
            elif name in texts:
                self._known_fields.add(name)
            elif name in self._known_fields:
                texts[name] = ""
            elif len(name) > 1 and (texts or "{prompt}" in self._template):
                self._check_unfilled(name, problem, where)
        *earlier, last = problem.messages
        pieces = templates.filled(self._template, texts)
        if "<image" in "".join(pieces) and _has_image_place(problem):
            shown = "".join(turn["content"] for turn in earlier)
            pieces = tuple(without_images_of(shown, piece) for piece in pieces)
            pieces = at_marks(pieces, last["content"], where)
        if len(pieces) > 1:
            return replace(problem, around=pieces)
        if texts:
            text = with_images_of(last["content"], pieces[0])
            turns = [*earlier, {"role": "user", "content": text}]
            prompt = text if isinstance(problem.prompt, str) else turns
            return replace(problem, prompt=prompt, around=("", ""))
        if list(problem.columns) != ["prompt"]:
            raise UsageError(
                f"prompt_template names neither {{prompt}} nor a column of {where}, which has: "
                f"{', '.join(describe_columns(problem.columns))}. Put one of them in braces."
            )
        self._warn("template", f"{where} has no columns for prompt_template, so it is used alone.")
        return replace(problem, around=("", ""))

    def _check_unfilled(self, name: str, problem: Problem, where: str) -> None:
        """Refuse a field that is a column's name misspelt. Any other may be meant as it stands."""
        if name in self._warned:
            return
        fault = f"{where} has no column {name!r}, so the model reads {{{name}}} as it stands"
        usable = [c for c in describe_columns(problem.columns) if fold(c) not in ANSWER_COLUMNS]
        if near := difflib.get_close_matches(name, usable, n=1, cutoff=0.75):
            refuse("misspelt field", f"{fault} in prompt_template. Write {{{near[0]}}}.")
        self._warn(name, f"{fault} in prompt_template.")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", message)


def wording(problem: Problem) -> str:
    """Return what a problem asks, as a key that ignores its case, its spacing and its task."""
    *earlier, last = (message["content"] for message in problem.messages)
    _, system = find_column(problem.columns, ("system",))
    asked = " ".join([str(system or ""), *earlier, problem.asked or last, *(problem.around or ())])
    return " ".join(asked.casefold().split())


def _has_image_place(problem: Problem) -> bool:
    """Return whether the row has images, or an image column that it leaves blank."""
    return column_tags(problem.columns) is not None or bool(images_in(problem.columns))


def _with_images(problem: Problem, text: str) -> Problem:
    """Return the problem with those of its row's images that stand in the text of its turns."""
    is_episode = "turns" in problem.columns and is_attempt(problem)  # Its turns are kept apart.
    if not (is_episode or "<image:" in text):
        return problem
    images = list(dict.fromkeys(given.image for given in images_in(problem.columns)))
    return replace(problem, images=tuple(images) if is_episode else standing_in(text, images))


def _refuse_bad_answer(answer: Any, exchange: Exchange, where: str) -> None:
    """Refuse a row whose answer column holds the very reply that it marks as bad."""
    if isinstance(answer, str) and answer == exchange.reply[-1]["content"]:
        refuse(
            "bad answer",
            f"{where} marks its reply as bad, yet has the same text as its answer. Remove such "
            "rows, or name another column as the answer.",
        )


def _check_text(texts: Iterable[Any], where: str) -> None:
    """Refuse invalid Unicode, and a LaTeX command that has lost its backslash."""
    for text in texts:
        if not isinstance(text, str) or text.isprintable():
            continue
        if not text.isascii() and (half := _SURROGATE.search(text)):
            raise UsageError(
                f"{where} has half of a character, {ascii(half[0])[1:-1]}, as cutting an emoji "
                "in two leaves. Remove it."
            )
        if fault := lost_backslash(text):
            refuse(_BACKSLASH, f"{where} {fault} In JSON and Python, write each backslash twice.")


def _mended(value: Any) -> Any:
    """Return a row, or a part of one, with the lost backslashes put back in its text."""
    if isinstance(value, Mapping):
        return {name: _mended(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_mended, value))
    return with_backslashes(value) if type(value) is str else value
