"""`groupwise eval`."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from groupwise.cli import SUMMARIES
from groupwise.cli.data import READING
from groupwise.cli.models import (
    GRADING,
    SAMPLING,
    SAMPLING_HELP,
    TASK_OPTIONS,
    run_of,
    sampling_config,
)
from groupwise.cli.options import Parser, flag
from groupwise.compat import maths_suite
from groupwise.config import Config, TagOptions, Trait, defaults, options_with
from groupwise.config.presets import SAMPLING_PRESETS
from groupwise.config.recipe import IN_MEMORY
from groupwise.config.values import server_url
from groupwise.data.order import fixed_subset
from groupwise.data.problems import held_out_problems, to_problem
from groupwise.data.sources import open_source
from groupwise.errors import UsageError, printable
from groupwise.eval import wording, wrong_step
from groupwise.eval.evaluator import Evaluator
from groupwise.eval.metrics import all_metrics, difference
from groupwise.runs.display import Display
from groupwise.runs.folder import to_json
from groupwise.tasks.loading import load_environment
from groupwise.types import Problem

Result = tuple[dict[str, Any], Iterable[str]]
"""Metrics, and the same as lines of text."""


def evaluate(argv: Sequence[str]) -> None:
    own, options = _read(argv)
    config = sampling_config(options, greedy=own.samples == 1)
    if own.samples < 1 or (own.samples > 1 and config.temperature == 0):
        raise UsageError("--samples must be 1, or more than 1 at a temperature above 0.")
    problems = _problems(config)
    with redirect_stdout(sys.stderr), Display(stderr=True) as display:  # A reward may print.
        if own.first_wrong_step:
            config = config.replace(
                rewards=wrong_step.STEP_TASKS, **defaults("reward_weights", *TASK_OPTIONS)
            )
        elif any(str(reward).startswith(IN_MEMORY) for reward in config.rewards):
            display.say("The run's rewards were Python objects, so only accuracy is scored.")
            config = config.replace(rewards="accuracy", **defaults("reward_weights", *TASK_OPTIONS))
        if own.url:  # A run gives only the prompts, and any other name is the server's.
            name = options.get("model")
            config = config.replace(model=None if run_of(name) else name)
        evaluator = Evaluator(config, own.url, own.samples, load_environment(config), display)
        if own.first_wrong_step:
            found, lines = _wrong_steps(evaluator, problems, own.output)
        else:
            found, lines = _measure(
                evaluator, problems, _rival(evaluator, own, options), own.output
            )
    print(to_json(found) if own.json else printable("\n".join(lines)))


def describe_test(config: Config) -> str:
    """What `eval` would say of this model on the config's held-out problems."""
    with Display() as display:
        evaluator = Evaluator(config, None, 1, load_environment(config), display)
        return printable("\n".join(_measure(evaluator, _problems(config), None, None)[1]))


def _read(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    parser = Parser("eval", "--model MODEL|RUN --data DATA [flags]", SUMMARIES["eval"])
    add = parser.add_argument
    add("--samples", type=int, default=1, metavar="K", help="Answers per problem.")
    add("--preset", choices=SAMPLING_PRESETS, help="A temperature, top-k and top-p.")
    add("--url", help="Ask this OpenAI-compatible server, with --model as its name for the model.")
    add("--against", metavar="MODEL", help="A second model or run, to compare pair by pair.")
    add("--against-url", metavar="URL", help="The second model's server.")
    add(
        "--first-wrong-step", action="store_true", help="Find where each model_solution goes wrong."
    )
    add(
        "--output",
        type=lambda text: Path(text).expanduser(),
        metavar="FOLDER",
        help="Keep the attempts here. The same command then resumes.",
    )
    add("--json", action="store_true", help="Print one JSON object.")
    parser.add_options(
        (*SAMPLING, *GRADING, *READING, "data", "eval_split", "eval_size"),
        **SAMPLING_HELP,
        data="A file, a folder of splits or a Hub name. Default: a run's held-out data.",
        temperature="Default: greedy for one sample, else the run's, or 1.",
        eval_size="Take a fixed subset of this many problems. Default: all.",
    )
    own, options, words = parser.read(maths_suite.for_eval(argv))
    parser.refuse_extra(words)
    for name in ("url", "against_url"):
        try:
            setattr(own, name, getattr(own, name) and server_url(getattr(own, name)))
        except ValueError as error:
            parser.error(f"{flag(name)} cannot be that: {error}")
    for name in sorted(options.keys() & options_with(Trait.LOCAL)) if own.url else ():
        parser.error(f"{flag(name)} is for a model that is loaded here, not one at --url")
    if own.first_wrong_step and (
        own.against
        or own.against_url
        or options.keys() & {"rewards", "reward_weights", *TASK_OPTIONS}
    ):
        parser.error("--first-wrong-step takes one model, and no rewards or options of tasks")
    if "data" in options:  # How a run's own data was read says nothing about this.
        options = defaults("eval_split", *READING) | {"eval_data": options["data"]} | options
    return own, {"eval_size": None} | SAMPLING_PRESETS.get(own.preset, {}) | options


def _problems(config: Config) -> list[Problem]:
    if config.eval_data is not None:
        return held_out_problems(open_source(config.eval_data, config), config.eval_split)
    splits = open_source(config.data, config) if config.data else {}
    if not splits.keys() - {None, config.train_split}:
        raise UsageError("There is nothing held out to evaluate on. Give --data.")
    return held_out_problems(splits, config.eval_split)


def _measure(
    evaluator: Evaluator, problems: list[Problem], rival: Evaluator | None, output: Path | None
) -> Result:
    config, environment = evaluator.config, evaluator.environment
    if config.rewards == ["accuracy"] and all(problem.answer is None for problem in problems):
        raise UsageError("No problem has an answer. Add an answer column, or give --rewards.")
    problems = fixed_subset(environment.build_prompts(problems, drop=True), config.eval_size)
    cache = evaluator.cache(output, "attempts", problems)
    problems = evaluator.client.usable(problems)
    rows = evaluator.attempts(problems, cache)
    found: dict[str, Any] = all_metrics(rows, environment) | {
        "format_asked": environment.asks_for_format(problems),
        "samples": evaluator.samples,
        "temperature": config.temperature,
    }
    lines = list(wording.describe_metrics(found))
    if rival:
        del evaluator.client  # The two need not fit in memory together.
        afresh = rival.environment.build_prompts(
            [to_problem(each.columns, "A row") for each in problems]
        )
        folder = output and output / "against"
        theirs = rival.attempts(afresh, rival.cache(folder, "attempts", afresh))
        found |= {
            "against": all_metrics(theirs, environment)
            | {"format_asked": rival.environment.asks_for_format(afresh)},
            "difference": difference(rows, theirs),
        }
        lines += ["", "Against:", *wording.describe_metrics(found["against"]), ""]
        lines.append(wording.describe_difference(found["difference"]))
    cache.conclude(found)
    return found, lines


def _rival(
    evaluator: Evaluator, own: argparse.Namespace, options: dict[str, Any]
) -> Evaluator | None:
    """A run brings its own prompts and tags, and any other model is given the first one's."""
    if not (own.against or own.against_url):
        return None
    if run_of(own.against):
        config = sampling_config(options | {"model": own.against}, greedy=own.samples == 1)
        shared = {
            n: getattr(evaluator.config, n) for n in GRADING if n not in TagOptions.model_fields
        }
        config = config.replace(**shared | ({"model": None} if own.against_url else {}))
        return replace(
            evaluator, config=config, url=own.against_url, environment=load_environment(config)
        )
    config = evaluator.config.replace(model=own.against, **defaults("adapter", "tokenizer"))
    return replace(evaluator, config=config, url=own.against_url)


def _wrong_steps(evaluator: Evaluator, problems: list[Problem], output: Path | None) -> Result:
    problems = fixed_subset(wrong_step.with_solutions(problems), evaluator.config.eval_size)
    cache = evaluator.cache(output, "first wrong step", problems)
    found = wrong_step.step_metrics(wrong_step.find_wrong_steps(evaluator, problems, cache))
    cache.conclude(found)
    return found, wording.describe_steps(found)
