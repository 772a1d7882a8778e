"""`groupwise.generate`, `groupwise generate` and `groupwise chat`: replies, with no grading."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from groupwise.data.columns import (
    CONVERSATION_COLUMNS,
    IMAGE_COLUMNS,
    MISSING,
    PROMPT_COLUMNS,
    Row,
    find_filled,
    lookup,
    numbered,
    remap,
)
from groupwise.data.images.image_reader import UnusableImage
from groupwise.data.images.payloads import Origin
from groupwise.data.problems import ProblemReader
from groupwise.data.sources import records
from groupwise.data.templates import around_images, names_columns, with_image_marks
from groupwise.errors import UsageError
from groupwise.eval.collectors import load_collector
from groupwise.rollout import GroupParams
from groupwise.rollout.collector import Collector
from groupwise.runs.display import Display
from groupwise.runs.settings import SAMPLING, model_name, refuse_others, run_of, sampling_config
from groupwise.runs.wording import describe_transcript
from groupwise.tasks.registry import task_instruction
from groupwise.types import Group, Problem

_ENDED = ("answer", "environment")


def generate(
    model: Any, prompts: Any, *, task: str | None = None, confidence: bool = False, **options: Any
) -> Any:
    """A run's or a model's reply to one text, or a list of its replies to a list of prompts.

    Each prompt in a list is text, a list of messages, or a row. A run brings its own system
    prompt and template. It is greedy unless given a temperature. With `confidence`, each reply
    is a pair: its text, and the probability that the model gives to all of that text.
    """
    refuse_others("generate", options, (*SAMPLING, "columns"))
    answerer = Answerer(options | {"model": model_name(model)}, task, with_confidence=confidence)
    is_one = isinstance(prompts, str | Mapping) or _is_conversation(prompts)
    rows = [prompts] if is_one else records(prompts)
    with Display(stderr=True) as display:
        problems = answerer.read(numbered("The prompts", rows))
        groups = answerer.answer(problems, display)
    replies = [(reply_of(g), confidence_of(g)) if confidence else reply_of(g) for g in groups]
    return replies[0] if is_one else replies


def reply_of(group: Group) -> str:
    return group.prefill + group.completions[0].text


def confidence_of(group: Group) -> float:
    """Return the probability of the model's tokens, with the one that ends the reply.

    A greedy reply's log-probabilities are at temperature 1. Under a response format they are among
    the allowed tokens. A reply that did not end is no answer, however likely its beginning.
    """
    reply = group.completions[0]
    if reply.truncated or (reply.transcript and reply.transcript.ending not in _ENDED):
        return 0.0
    return math.exp(math.fsum(compress(reply.logprobs, reply.loss_mask)))


class Answerer:
    """A model with the prompt settings that it was trained with. It loads on first use."""

    def __init__(
        self, options: Mapping[str, Any], task: str | None, *, with_confidence: bool = False
    ) -> None:
        config = sampling_config(options, greedy=True)
        if with_confidence and config.temperature not in (0, 1):
            raise UsageError(
                f"Confidence is the model's own probability, which temperature "
                f"{config.temperature:g} would distort. Leave temperature unset, or give 1."
            )
        instruction = task_instruction(run := run_of(options.get("model")), task)
        self._expects_images = bool(run and run.record["has_images"])
        self._run_columns = run.record["columns"] if run else ()
        self.config = config.replace(system_prompt=config.system_prompt or instruction)
        self._given_columns = "columns" in options
        self._collector: Collector | None = None
        self._turn = 0

    def read(self, rows: Iterable[Row], origin: Origin | None = None) -> list[Problem]:
        mapped = (remap(row, self._columns_for(row[1])) for row in rows)
        return ProblemReader(self.config, origin).problems(mapped)

    def question(self, text: str, images: Sequence[Path]) -> Problem:
        """Return a typed question, whose images stand where a row's image column would."""
        if images and (template := self.config.prompt_template):
            template = around_images(template, self.config.columns)
            self.config = self.config.replace(prompt_template=template)
        # The template may call that column by any of its names.
        own = (theirs for ours, theirs in self.config.columns.items() if ours in IMAGE_COLUMNS)
        row = {"prompt": text} | {name: list(images) for name in (*IMAGE_COLUMNS, *own)}
        (problem,) = self.read([("The prompt", row if images else text)])
        return problem

    def expect_messages(self) -> None:
        """Fit `prompt_template` to messages, or refuse one that needs a row's columns."""
        if not (given := self.config.prompt_template):
            return
        mapping = self.config.columns
        template = around_images(given, mapping)
        if self._expects_images:
            template = with_image_marks(template, mapping)
        if names_columns(template, self._run_columns):
            raise UsageError(
                f"prompt_template {given!r:.200} is filled from a row's columns, which a message "
                "does not have. Give --prompt-template null, and send whole prompts in that form."
            )
        self.config = self.config.replace(prompt_template=template)
        self.read([("A message", "Hello")])  # This warns of any other name in braces.

    def is_blank(self, row: Row, origin: Origin) -> bool:
        """Return whether the row needs a prompt, and has nothing in the column for it."""
        if "{prompt}" not in (self.config.prompt_template or "{prompt}"):
            return False
        prompt = row[1]
        if isinstance(prompt, Mapping):
            if column := self._columns_for(prompt).get("prompt"):
                prompt = lookup(prompt, column)
            else:
                _, prompt = find_filled(prompt, (*PROMPT_COLUMNS, *CONVERSATION_COLUMNS))
        if prompt is not MISSING and find_filled({"prompt": prompt}, ("prompt",))[1] not in (
            None,
            [],
        ):
            return False
        try:
            self.read([row], origin)  # An environment or another column may give the prompt.
        except UnusableImage:
            raise
        except UsageError:
            return True
        return False

    def _columns_for(self, row: Any) -> Mapping[str, str]:
        """Of a run's own names for columns, those that the row has: it need have no answer."""
        if self._given_columns:
            return self.config.columns
        columns = self.config.columns.items()
        return {ours: its for ours, its in columns if lookup(row, its) is not MISSING}

    def load(self, display: Display) -> Collector:
        if self._collector is None:
            display.phase("Loading the model")
            self._collector = load_collector(self.config)
        return self._collector

    def answer(self, problems: Sequence[Problem], display: Display) -> list[Group]:
        if not problems:
            return []
        config, collector = self.config, self.load(display)
        if self._expects_images and not (self._turn or any(p.images for p in problems)):
            hint = "Give --image, or rows with an image column."
            display.say(f"Warning: The run had images, but no prompt has one. {hint}", "yellow")
        params = GroupParams(
            config.answer_budget, temperature=config.temperature, stream=(0, self._turn)
        )
        self._turn += 1
        groups = collector.start(collector.prompts(problems), params)(display.phase("Writing"))
        if len(groups) == 1 and (transcript := groups[0].completions[0].transcript):
            if (asked := groups[0].problem.messages) != problems[0].messages:
                display.say(f"With the environment's text: {asked[-1]['content']}", "dim")
            said = transcript.messages if transcript.agent else transcript.messages[:-1]
            display.say(describe_transcript(said, transcript.ending), "dim")
        for error in {run.error for g in groups if (run := g.completions[0].agent) and run.error}:
            display.say(f"Warning: The agent ended with {error}", "yellow")
        for failure in {
            t.failure for g in groups if (t := g.completions[0].transcript) and t.failure
        }:
            display.say(f"Warning: {failure}", "yellow")
        if cut := [g.completions[0] for g in groups if g.completions[0].truncated]:
            some = f"{len(cut)} of {len(groups)} replies were cut" if groups[1:] else "Cut"
            display.say(f"{some} off at {len(cut[0].ids)} tokens: see --max-completion-length.")
        return groups


def _is_conversation(prompts: Any) -> bool:
    first = prompts[0] if isinstance(prompts, list) and prompts else None
    return isinstance(first, Mapping) and {"role", "content"} <= first.keys()
