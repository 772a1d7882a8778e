"""`groupwise.evaluate` and `groupwise eval`: one model's metrics, or two models' compared."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from groupwise.config import Config, TagOptions, Trait, defaults, options_with
from groupwise.config.keys import refuse_shared_key
from groupwise.config.presets import SAMPLING_PRESETS
from groupwise.config.recipe import IN_MEMORY, as_recipe
from groupwise.config.values import MOST_SAMPLES, server_url
from groupwise.data.columns import find_column, fold
from groupwise.data.holdout import held_out_rows
from groupwise.data.order import fixed_subset
from groupwise.data.overlap import Fingerprints, problem_keys
from groupwise.data.problems import ProblemReader
from groupwise.data.run_data import read_run_data
from groupwise.data.sources import HELD_OUT_SPLITS, open_source
from groupwise.data.splits import HELD_OUT_ROWS, held_out_problems, held_out_split
from groupwise.data.store import select
from groupwise.errors import UsageError, suggestion
from groupwise.eval.attempts import Row
from groupwise.eval.counting import CountedProblems
from groupwise.eval.evaluator import Evaluator
from groupwise.eval.metrics import all_metrics, fingerprint, record_of
from groupwise.rewards.grader import Grader
from groupwise.rollout.unseen import check_unseen
from groupwise.runs.display import Display
from groupwise.runs.evaluation import EvaluationRecord, Mismatch, compare
from groupwise.runs.folder import RunFolder
from groupwise.runs.logs import Record
from groupwise.runs.settings import (
    GRADING,
    READING,
    SAMPLING,
    TASK_OPTIONS,
    model_name,
    refuse_others,
    run_of,
    sampling_config,
)
from groupwise.tasks.registry import load_grader
from groupwise.types import Problem

log = logging.getLogger(__name__)

OPTIONS = (*SAMPLING, *GRADING, *READING, "metric", "data", "eval_split", "eval_size")


def evaluate(
    model: Any,
    data: Any = None,
    *,
    samples: int = 1,
    preset: str | None = None,
    against: Any = None,
    by: str | Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    url: str | None = None,
    against_url: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Measure a run or a model, and return what `groupwise eval --json` prints.

    `data` is given as to `train`. By default it is a run's held-out data, graded by its rewards.
    """
    refuse_others("evaluate", options, OPTIONS)
    rewards = model.rewards_in_memory if isinstance(model, RunFolder) else None
    options |= {"model": model_name(model)} | ({} if data is None else {"data": data})
    folder = Path(output).expanduser().absolute() if output else None
    columns = [by] if isinstance(by, str) else by
    request = EvaluationRequest(
        options, samples, preset, url, model_name(against), against_url, columns, folder
    )
    with request.opened(rewards) as (evaluator, problems):
        return request.measure(evaluator, problems)


@dataclass(frozen=True)
class EvaluationRequest:
    """What `groupwise eval` was asked: a model and its options, and how to sample and compare."""

    options: dict[str, Any]
    samples: int = 1
    preset: str | None = None
    url: str | None = None
    against: Any = None
    against_url: str | None = None
    by: Sequence[str] = ()
    output: Path | None = None

    def __post_init__(self) -> None:
        if self.preset not in (None, *SAMPLING_PRESETS):
            known = ", ".join(SAMPLING_PRESETS)
            raise UsageError(f"There is no preset {self.preset!r}. Choose from {known}.")
        for name in ("url", "against_url"):
            try:
                object.__setattr__(self, name, (url := getattr(self, name)) and server_url(url))
            except ValueError as error:
                raise UsageError(f"--{name.replace('_', '-')} cannot be that: {error}.") from None
        for name in sorted(self.options.keys() & options_with(Trait.LOCAL)) if self.url else ():
            raise UsageError(
                f"--{name.replace('_', '-')} is for a model that is loaded here, not one at --url."
            )

    @contextmanager
    def opened(
        self, in_memory: Sequence[Any] | None = None, **changes: Any
    ) -> Iterator[tuple[Evaluator, list[Problem]]]:
        """Yield the evaluator and the problems. `in_memory` are a run's rewards from Python."""
        name = self.options.get("model")
        config = self._config(name).replace(**changes)
        refuse_shared_key(config, self.url, self.against_url)
        if self.samples > MOST_SAMPLES:
            raise UsageError(f"--samples cannot be above {MOST_SAMPLES:,}. Lower it.")
        if self.samples < 1 or (self.samples > 1 and config.temperature == 0):
            raise UsageError("--samples must be 1, or more than 1 at a temperature above 0.")
        with redirect_stdout(sys.stderr), Display(stderr=True) as display:  # A reward may print.
            problems = problems_to_evaluate(config, run_of(name))
            if any(str(reward).startswith(IN_MEMORY) for reward in config.rewards):
                config = _with_rewards(config, in_memory, display)
            if self.url:  # A run gives only the prompts, and any other name is the server's.
                config = config.replace(model=None if run_of(name) else name)
            yield (
                Evaluator(config, self.url, self.samples, load_grader(config), display),
                problems,
            )

    def measure(self, evaluator: Evaluator, problems: list[Problem]) -> dict[str, Any]:
        config, grader = evaluator.config, evaluator.grader
        rival = self._rival(evaluator)
        _refuse_unscorable(evaluator, problems, has_rival=bool(rival))
        problems = fixed_subset(grader.build_prompts(problems, drop=True), config.eval_size)
        _column_values(problems, self.by)  # A wrong name is refused before the model is loaded.
        grader.check_golds(problems)
        check_unseen(problems, config)
        cache = evaluator.cache(self.output, "attempts", problems)

        problems = evaluator.client.usable(problems)
        rows = evaluator.attempt_rows(problems, cache)
        metric = grader.metric_given([row["correct"] for row in rows if not row["failure"]]).name
        counted = CountedProblems(problems, grader, config)
        if rival:
            del evaluator.client  # The two need not fit in memory together.
            metrics = self._against(evaluator, rival, counted, rows, metric)
        else:
            metrics = self._record(
                evaluator, grader, self.options.get("model"), counted, rows, metric
            ).totals
        metrics = {
            **metrics,
            "format_asked": grader.asks_for_format(problems),
            "samples": self.samples,
            "temperature": config.temperature,
            "inherited_prompt": self._inherited_prompt(config),
        }
        cache.conclude(metrics)
        return metrics

    def _against(
        self,
        evaluator: Evaluator,
        rival: Evaluator,
        counted: CountedProblems,
        rows: list[Row],
        metric: str,
    ) -> Record:
        """Evaluate the rival. Returns the first model's metrics, `against` and `difference`."""
        problems, grader = counted.problems, evaluator.grader
        as_read = ProblemReader(rival.config).problems(("A row", p.columns) for p in problems)
        as_asked = rival.grader.build_prompts(as_read)
        folder = self.output and self.output / "against"
        rival_rows = rival.attempt_rows(as_asked, rival.cache(folder, "attempts", as_asked))
        rows = evaluator.judged_beside(problems, rows, rival_rows)
        rival_rows = evaluator.judged_beside(problems, rival_rows, rival_rows)  # All ties.
        ours = self._record(evaluator, grader, self.options.get("model"), counted, rows, metric)
        theirs = self._record(rival, grader, self.against, counted, rival_rows, metric)
        try:
            difference = compare(theirs, ours)
        except Mismatch as mismatch:
            raise UsageError(
                f"The models cannot be compared: {mismatch}. Give --environment for both."
            ) from mismatch
        against = {**theirs.totals, "format_asked": rival.grader.asks_for_format(as_asked)}
        return {**ours.totals, "against": against, "difference": difference}

    def _record(
        self,
        side: Evaluator,
        grader: Grader,
        model: Any,
        counted: CountedProblems,
        rows: Sequence[Row],
        metric: str,
    ) -> EvaluationRecord:
        """Return one model's results. `grader` is the first model's, which reads both sides."""
        rows = [row for row in rows if row["problem_index"] not in counted.dropped]
        by = _column_values(counted.kept, self.by)
        seen = counted.seen_by(model, side.config.adapter)
        totals = all_metrics(rows, grader, metric, by) | {
            "left_out": dict(Counter(counted.dropped.values())),
            "trained_on": [index for index, reason in seen.items() if reason == "trained"],
            "chosen_on": list(seen.values()).count("chose"),
        }
        graded = fingerprint(side.config, side.grader, counted.problems)
        record = record_of(rows, totals, counted.ids, graded)
        return replace(record, left_out={counted.ids[index]: seen[index] for index in seen})

    def _config(self, model: Any) -> Config:
        options, run = self.options | {"model": model}, run_of(self.options.get("model"))
        if "data" not in options:
            options = _only_set(run) | options
        if "data" in options:  # How a run's own data was read says nothing about other data.
            unset = defaults("eval_split", "holdout", *READING)
            if run and _is_within_data(run, options["data"]):
                unset |= {name: getattr(run.config, name) for name in READING}
            options = unset | {"eval_data": options["data"]} | options
        options = {"eval_size": None} | SAMPLING_PRESETS.get(self.preset or "", {}) | options
        return sampling_config(options, greedy=self.samples == 1)

    def _rival(self, evaluator: Evaluator) -> Evaluator | None:
        """A run brings its own prompts and tags, and any other model is given the first one's."""
        if not (self.against or self.against_url):
            return None
        if not run_of(self.against):
            config = evaluator.config.replace(
                model=self.against, **defaults("adapter", "tokenizer")
            )
            return replace(evaluator, config=config, url=self.against_url)
        names = {*GRADING, "metric"} - TagOptions.model_fields.keys()
        shared = {name: getattr(evaluator.config, name) for name in names}
        config = self._config(self.against).replace(
            **shared | ({"model": None} if self.against_url else {})
        )
        return replace(evaluator, config=config, url=self.against_url, grader=load_grader(config))

    def _inherited_prompt(self, config: Config) -> dict[str, str]:
        """Return the prompt settings that the model brought, if the data may be of another task."""
        if "data" not in self.options:
            return {}
        run, data = run_of(self.options.get("model")), as_recipe(config)["eval_data"]
        if run and data != IN_MEMORY and data in (run.config.data, run.config.eval_data):
            return {}
        names = (name for name in ("system_prompt", "prompt_template") if name not in self.options)
        return {name: text for name in names if (text := getattr(config, name))}


def problems_to_evaluate(config: Config, run: RunFolder | None = None) -> list[Problem]:
    sources = (config.eval_data, config.data, config.sft_data)
    source = next((given for given in sources if given is not None), None)
    if run and isinstance(source, str):
        saved = run.path / HELD_OUT_ROWS
        # A later round was judged on an earlier run's rows, and that run may have gone.
        is_copy = source == run.config.eval_data and Path(source).name == HELD_OUT_ROWS
        if saved.exists() and (is_copy or source == IN_MEMORY):
            return held_out_problems(str(saved), config.replace(**defaults("eval_split")))
        if source == IN_MEMORY:
            raise UsageError(
                f"The run in {run.path} was given its data in Python, and kept none. Give --data."
            )
    if config.eval_data is not None:
        return held_out_problems(config.eval_data, config)
    splits = open_source(config.data, config) if config.data else {}
    has_split = config.eval_split or splits.keys() & set(HELD_OUT_SPLITS)
    if run and run.evaluations and not has_split and config.holdout != 0:
        return _held_out_share(config)
    if not splits.keys() - {None, config.train_split}:
        raise UsageError("There is nothing held out to evaluate on. Give --data.")
    return held_out_split(splits, config)


def _held_out_share(config: Config) -> list[Problem]:
    """Return the rows that a run with these options holds out of its data."""
    problems = read_run_data(config).train
    is_held = held_out_rows(problem_keys(Fingerprints.of(problems, config)), config.holdout)
    if not is_held.any():
        raise UsageError(
            "The run's data has changed, and is too small to hold any out. Give --data."
        )
    return list(select(problems, is_held))


def _is_within_data(run: RunFolder, source: Any) -> bool:
    """Return whether the source is the run's `data`, or a file in that folder."""
    if not (isinstance(source, str | os.PathLike) and isinstance(run.config.data, str)):
        return False
    return Path(source).expanduser().resolve().is_relative_to(Path(run.config.data).resolve())


def _only_set(run: RunFolder | None) -> dict[str, Any]:
    """The options of a run's first held-out set, where its verdict was about that one."""
    if not (run and (sets := run.config.eval_sets) and run.evaluations):
        return {}
    name, options = next(iter(sets.items()))
    return {} if name in run.evaluation_records[0].sets else options


def _with_rewards(config: Config, rewards: Sequence[Any] | None, display: Display) -> Config:
    if rewards:
        return config.replace(rewards=rewards)
    display.say("The run's rewards were Python objects, so only accuracy is scored. Give rewards.")
    return config.replace(**defaults("rewards", "reward_weights", "metric", *TASK_OPTIONS))


def _refuse_unscorable(
    evaluator: Evaluator, problems: Sequence[Problem], *, has_rival: bool
) -> None:
    grader = evaluator.grader
    if len(lacking := grader.unmet_needs(problems)) == len(grader.weights):
        what = next(iter(lacking.values()))
        what = "an answer" if what == "answer" else f"the {what} that the rewards need"
        raise UsageError(f"No problem has {what}. Add that column, or give --rewards.")
    for name in () if has_rival else grader.side_by_side:
        if grader.metric.name == name or len(grader.weights) == 1:
            raise UsageError(
                f"{name} can only compare two models. Give --against, or --rewards judge."
            )
        log.warning("%s can only compare two models, so it is left out. Give --against.", name)


def _column_values(problems: Sequence[Problem], names: Sequence[str]) -> dict[str, list[Any]]:
    columns = {name: [find_column(p.columns, [fold(name)])[1] for p in problems] for name in names}
    for name, values in columns.items():
        if all(value is None for value in values):
            known = list(map(str, problems[0].columns))
            hint = suggestion(name, known) or f" The columns are: {', '.join(known)}."
            raise UsageError(f"--by is {name!r}, but no row has that column.{hint}")
    return columns
