"""`groupwise chat`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from groupwise.cli import SUMMARIES
from groupwise.cli.parser import Parser
from groupwise.cli.sampling_flags import add_answering, add_images
from groupwise.config import EpisodeOptions, defaults
from groupwise.data.problems import ProblemReader
from groupwise.errors import UsageError, printable
from groupwise.eval.answerer import Answerer, reply_of
from groupwise.rollout.prompting import conversation
from groupwise.runs.display import Display
from groupwise.runs.settings import run_of
from groupwise.types import Message, Problem


def chat(argv: Sequence[str]) -> None:
    parser = Parser("chat", "--model MODEL|RUN [flags]", SUMMARIES["chat"])
    add_answering(parser)
    add_images(parser, "the first message")
    flags, options, words = parser.read(argv)
    parser.refuse_extra(words)
    if options.get("agent"):
        raise UsageError("chat talks to the model itself. To run an agent, use generate.")
    if (run := run_of(options.get("model"))) and run.config.agent:
        options = defaults(*EpisodeOptions.model_fields) | options
    answerer = Answerer(options, flags.task)
    answerer.expect_messages()
    shown = ProblemReader().problem({"images": flags.image}, "--image", needs_prompt=False)
    with Display(stderr=True) as display:
        answerer.load(display).image_bytes(shown)  # This refuses what the model cannot take.
        display.say("Type a message. /reset starts afresh, and /exit or Ctrl-D leaves.")
    history: list[Message] = []
    images = shown.images
    for line in _lines():
        if line == "/reset":
            history, images = [], shown.images
            continue
        said = line if history else f"{shown.prompt}{line}"
        problem = Problem([*history, {"role": "user", "content": said}], images=images)
        try:
            with Display(stderr=True) as display:
                (group,) = answerer.answer([problem], display)
        except UsageError as error:  # Such as a conversation that has outgrown the context.
            print(printable(f"{error} /reset starts afresh."), file=sys.stderr)
            continue
        print(printable(reply_of(group)), flush=True)
        episode = group.completions[0].transcript
        images += episode.images if episode else ()
        history += [
            conversation(problem, answerer.config)[-1],  # As the model saw it.
            *(episode.messages if episode else [{"role": "assistant", "content": reply_of(group)}]),
        ]


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing)
    with suppress(EOFError):
        while (line := input("> " * is_typed).strip()) != "/exit":
            if line:
                yield line
