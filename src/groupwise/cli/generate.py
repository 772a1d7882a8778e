"""`groupwise generate`."""

import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from groupwise.cli import SUMMARIES
from groupwise.cli.parser import Parser, absolute_path, flag
from groupwise.cli.sampling_flags import add_answering, add_images
from groupwise.data.columns import fold
from groupwise.data.files import read_file
from groupwise.data.images.payloads import Origin
from groupwise.data.images.row_image import images_in
from groupwise.data.writers import check_target, write_rows
from groupwise.errors import UsageError, printable
from groupwise.eval.answerer import Answerer, confidence_of, reply_of
from groupwise.runs.display import Display
from groupwise.runs.settings import READING
from groupwise.types import Group

log = logging.getLogger(__name__)

MOST_NAMED = 10
"""How many rows with a blank prompt are named one by one."""


def generate(argv: Sequence[str]) -> None:
    usage = '--model MODEL|RUN [flags] "prompt" | --data FILE --output FILE'
    parser = Parser("generate", usage, SUMMARIES["generate"])
    add_answering(parser, ("data", *READING), data="A file of prompts, in place of one.")
    add_images(parser, "the prompt")
    parser.add_argument(
        "--output",
        type=absolute_path,
        metavar="FILE",
        help="A new file for the rows of --data, each with its completion and finish_reason.",
    )
    parser.add_argument(
        "--confidence",
        action="store_true",
        help="Also give the probability, from 0 to 1, that the model gives to each whole reply.",
    )
    flags, options, words = parser.read(argv)
    if bool(options.get("data")) != bool(flags.output):
        parser.error("--data and --output go together")
    if flags.output:
        parser.refuse_extra(words)
        if flags.image:
            parser.error("--image goes with one prompt. With --data, give the rows an image column")
        _answer_file(options, flags.task, flags.output, with_confidence=flags.confidence)
        return
    words = words or [""] * bool(flags.image)  # A run's template may hold the question.
    if len(words) != 1:
        parser.error(f"generate takes one prompt, in quotes, but got {len(words)}")
    for name in options.keys() & READING:
        parser.error(f"{flag(name)} needs --data")
    answerer = Answerer(options, flags.task, with_confidence=flags.confidence)
    with Display(stderr=True) as display:
        (group,) = answerer.answer([answerer.question(words[0], flags.image)], display)
    print(printable(reply_of(group)))
    if flags.confidence:
        print(f"Confidence: {confidence_of(group):.4g}")


def _answer_file(
    options: dict[str, Any], task: str | None, output: Path, *, with_confidence: bool
) -> None:
    check_target(output)
    if not (source := absolute_path(options["data"])).is_file():
        raise UsageError(f"There is no file {source}. Give --data a file of prompts.")
    answerer = Answerer(options, task, with_confidence=with_confidence)
    config = answerer.config.replace(data_encoding=options.get("data_encoding", "utf-8"))
    origin = Origin.beside(source)
    with Display(stderr=True) as display:
        if not (rows := list(read_file(source, config))):
            raise UsageError(f"{source} has no rows. Add some.")
        # With no prompt at all, every row is read, for the error that says which columns there are.
        filled = [index for index, row in enumerate(rows) if not answerer.is_blank(row, origin)]
        asked = filled or range(len(rows))
        problems = answerer.read((rows[index] for index in asked), origin)
        blank = sorted({*range(len(rows))} - {*asked})
        for index in blank[:MOST_NAMED]:
            log.warning("%s has a blank prompt, so it gets no reply.", rows[index][0])
        groups = dict(zip(asked, answerer.answer(problems, display), strict=True))

    given = [row if isinstance(row, dict) else {"prompt": row} for _, row in rows]
    for index, problem in zip(asked, problems, strict=True):
        if problem.images:  # As they were read, they can be written to another folder.
            read = {name: value for name, value in problem.columns.items() if images_in(value)}
            given[index] = {name: read.get(name, value) for name, value in given[index].items()}
    taken = {fold(name) for row in given for name in row}
    reply = _unused("completion", taken)
    added: dict[str, Callable[[Group], Any]] = {
        reply: reply_of,
        _unused("finish_reason", taken): lambda group: group.completions[0].finish_reason,
    }
    if with_confidence:
        added[_unused("confidence", taken)] = confidence_of
    answered = [
        row
        | {name: value(groups[index]) if index in groups else None for name, value in added.items()}
        for index, row in enumerate(given)
    ]
    _write(output, answered)
    unanswered = f" Rows with a blank prompt have none: {len(blank):,}." * bool(blank)
    written = f"Wrote {len(answered):,} rows to {output}, with each reply under {reply}."
    print(printable(written + unanswered))


def _unused(name: str, taken: Collection[str]) -> str:
    """Return a name for a new column that leaves the file's own columns as they are."""
    while name in taken:
        name = f"new_{name}"
    return name


def _write(output: Path, answered: Sequence[dict[str, Any]]) -> None:
    """Write the rows. If that format cannot hold them, keep them as JSONL, and then raise."""
    try:
        write_rows(output, answered)
    except UsageError as error:
        if output.suffix == ".jsonl":
            raise
        write_rows(spare := output.with_name(f"{output.name}.jsonl"), answered)
        raise UsageError(f"{error} The replies are in {spare}.") from error
