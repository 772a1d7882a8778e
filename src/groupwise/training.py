"""The one loop: evaluate, then sample, score, update and log, then give a verdict."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from groupwise.backends.packing import shape_of
from groupwise.config import Config
from groupwise.data.order import fixed_subset, step_batch
from groupwise.data.problems import fingerprint, training_problems
from groupwise.data.prompts import Prompt
from groupwise.errors import UsageError
from groupwise.evaluation import answer_budget, evaluate
from groupwise.recipe import read_recipe
from groupwise.records import Group, Problem, Shape
from groupwise.rewards.custom import Context
from groupwise.rewards.rubric import Score, mean
from groupwise.runs.display import Display
from groupwise.runs.folder import Run, RunWriter, is_run, resume_command
from groupwise.runs.interrupts import Interrupts
from groupwise.runs.report import write_report
from groupwise.runs.summary import summarize
from groupwise.trainer import Trainer

log = logging.getLogger(__name__)


def train(recipe: str | os.PathLike[str] | Config | None = None, /, **options: Any) -> Run:
    """Train a model and return its run.

    `recipe` is a YAML file, the name of a shipped recipe, or a `Config`. Keywords override it.
    """
    if isinstance(recipe, Config):
        config = recipe.replace(**options)
    else:
        config = Config(**(read_recipe(recipe) if recipe else {}) | options)

    if isinstance(config.model, str) and is_run(Path(config.model)):
        run = Run(config.model)
        raise UsageError(
            f"{run.path} is a run. To train on from its result, give --model {run.config.model} "
            f"--adapter {run.path / 'adapter'}."
        )

    with Display() as display:
        problems, held_out = training_problems(config)
        writer = RunWriter(config, fingerprint(problems, held_out))
        display.phase("Loading the model")
        loop = Loop(Trainer(config), problems, held_out, writer, display)
        with writer.open() as run:
            try:
                loop.run()
            except KeyboardInterrupt:
                display.facts(Resume=resume_command(run))
                raise
        display.conclude(run)
    return run


class Loop:
    """Setting one up checks all that can be checked, before anything is written."""

    def __init__(
        self,
        trainer: Trainer,
        problems: list[Problem],
        held_out: list[Problem],
        writer: RunWriter,
        display: Display,
    ) -> None:
        self._trainer, self._writer, self._display = trainer, writer, display
        self._config = config = trainer.config
        # The loop is the trainer's own, and shares the parts that are not public.
        self._rollouts, self._rubric = trainer._rollouts, trainer._rubric
        self._backend, self._interrupts = self._rollouts.backend, Interrupts()

        prompts = self._rollouts.prompts(self._judgeable(problems), drop_long=True)
        self._problems = [prompt.problem for prompt in prompts]
        self._held_out = self._rollouts.prompts(
            fixed_subset(held_out, config.eval_size), drop_long=True
        )
        self._warn_of_limits(prompts)
        step = self._shape(prompts, config.prompts_per_step, config.group_size, None)
        evaluation = None
        if self._held_out:
            evaluation = self._shape(self._held_out, len(self._held_out), 1, answer_budget(config))
        name = config.model if isinstance(config.model, str) else type(config.model).__name__
        display.facts(
            Model=f"{name}; {self._backend.describe()}",
            Data=f"{len(prompts):,} problems to train on, {len(self._held_out):,} to evaluate on",
            Steps=f"{config.steps}, each {config.prompts_per_step} prompts x {config.group_size} "
            f"completions of up to {config.max_completion_length} tokens",
            Memory=self._backend.plan(step, evaluation),
            Output=str(writer.run.path),
        )

    def run(self) -> None:
        trainer, writer = self._trainer, self._writer
        writer.restore(self._backend.learner)
        self._display.begin(trainer.step, self._config.steps)
        with self._interrupts:
            try:
                self._train()
            except KeyboardInterrupt:
                if not self._interrupts.forced:
                    self._checkpoint()
                    self._display.facts(Saved=f"a checkpoint after step {trainer.step}")
                raise
            writer.save_adapter(trainer.save)
            self._evaluate()
            writer.save_summary(summarize(writer.run.metrics, writer.run.evaluations))
            write_report(writer.run)

    def _train(self) -> None:
        config, trainer = self._config, self._trainer
        while trainer.step < config.steps:
            if trainer.step == 0 or _due(trainer.step, config.eval_every):
                self._evaluate()
            if trainer.step and _due(trainer.step, config.save_every):
                self._checkpoint()
            self._step()
        self._checkpoint()

    def _checkpoint(self) -> None:
        with self._interrupts.deferred():
            self._writer.checkpoint(self._backend.learner)

    def _step(self) -> None:
        config, trainer, display = self._config, self._trainer, self._display
        started = time.perf_counter()
        batch = step_batch(self._problems, trainer.step, config.prompts_per_step, config.seed)
        groups = trainer.generate(batch, progress=display.phase("Sampling"))
        sampled = time.perf_counter()

        display.phase("Scoring")
        context = self._context()
        scores = self._rubric.score(groups, context)
        scored = time.perf_counter()

        rewards = [[score.reward for score in group] for group in scores]
        progress = self._interrupts.yielding(display.phase("Learning"))
        with self._interrupts.deferred():  # The weights and the logs move on together.
            metrics = trainer.update(groups, rewards, progress=progress)
            finished = time.perf_counter()
            metrics |= _score_means(scores, context) | {
                "sample_seconds": sampled - started,
                "score_seconds": scored - sampled,
                "update_seconds": finished - scored - metrics["reference_seconds"],
                "step_seconds": finished - started,
                "tokens_per_second": metrics["completion_tokens"] / (finished - started),
                "peak_memory": self._backend.peak_memory(),
            }
            self._writer.append("samples", _sample_rows(trainer.step, groups, scores))
            self._writer.append("metrics", [metrics])
        display.step(metrics)

    def _evaluate(self) -> None:
        """Unless this step has been evaluated already, as a resumed one may have."""
        step, started = self._trainer.step, time.perf_counter()
        if not self._held_out or any(past["step"] == step for past in self._writer.run.evaluations):
            return
        result = evaluate(
            self._rollouts,
            self._rubric,
            self._held_out,
            answer_budget(self._config),
            context=self._context(),
            progress=self._display.phase("Evaluating"),
        )
        figures = {"step": step, **result.figures(), "seconds": time.perf_counter() - started}
        with self._interrupts.deferred():
            self._writer.append("eval_samples", _sample_rows(step, result.groups, result.scores))
            self._writer.append("evaluations", [figures | result.per_problem()])
        self._display.evaluation(figures)

    def _context(self) -> Context:
        step, config = self._trainer.step, self._config
        return Context(step, config.steps, step * config.prompts_per_step / len(self._problems))

    def _judgeable(self, problems: list[Problem]) -> list[Problem]:
        answered = [problem for problem in problems if problem.answer is not None]
        missing = len(problems) - len(answered)
        if not missing or not self._rubric.has_accuracy:
            return problems
        if not answered:
            columns = ", ".join(map(str, problems[0].columns))
            raise UsageError(
                f"The accuracy reward needs answers, but no row has one; the columns are: "
                f"{columns}. Add an answer column, or choose other rewards."
            )
        fate = "are left out" if self._rubric.only_accuracy else "get only the other rewards"
        log.warning("%d of %d problems have no answer, and %s.", missing, len(problems), fate)
        return answered if self._rubric.only_accuracy else problems

    def _warn_of_limits(self, prompts: Sequence[Prompt]) -> None:
        config = self._config
        budget = config.max_completion_length
        if cramped := sum(self._rollouts.room(prompt, budget) < budget for prompt in prompts):
            log.warning(
                "%d prompts leave less than max_completion_length of the model's %d-token "
                "context, so their completions will be cut off sooner.",
                cramped,
                self._backend.context_length,
            )
        defaults = Config()
        if (config.epsilon, config.epsilon_high) != (defaults.epsilon, defaults.epsilon_high):
            log.warning("epsilon has no effect here: each batch is used once, so its ratio is 1.")
        if not self._held_out:
            log.warning("Without eval_data, this run cannot tell whether the model improves.")
        trained_on = {prompt.ids for prompt in prompts}
        if leaked := sum(prompt.ids in trained_on for prompt in self._held_out):
            log.warning(
                "%d of %d held-out problems are also in the training data, which flatters the "
                "result. Remove them from one side.",
                leaked,
                len(self._held_out),
            )

    def _shape(self, prompts: Sequence[Prompt], count: int, size: int, budget: int | None) -> Shape:
        """The largest batch of `count` prompts that `prompts` can give."""
        tokens = budget or self._config.max_completion_length
        room = max(self._rollouts.room(prompt, tokens) for prompt in prompts)
        every = [prompt.ids for prompt in prompts]
        # A prompt that has a step to itself is all opening.
        whole = shape_of([max(every, key=len)] if count == 1 else every, size, room)
        return Shape(count, size, whole.prompt_length, room, whole.shared_length)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _score_means(scores: Sequence[Sequence[Score]], context: Context) -> dict[str, Any]:
    every = [score for group in scores for score in group]
    return {
        "accuracy": mean(score.correct for score in every),
        "rewards": {name: mean(s.rewards[name] for s in every) for name in every[0].rewards},
        "custom": {name: mean(values) for name, values in context.metrics.items()},
    }


def _sample_rows(
    step: int, groups: Sequence[Group], scores: Sequence[Sequence[Score]]
) -> list[dict[str, Any]]:
    return [
        {
            "step": step,
            "group": number,
            "prompt": group.problem.prompt,
            "completion": completion.text,
            "prefill": group.prefill,
            "extracted": score.answer,
            "gold": group.problem.answer,
            "reward": score.reward,
            "rewards": score.rewards,
            "tokens": len(completion.ids),
            "finish_reason": completion.finish_reason,
            "custom": score.extra,
        }
        for number, (group, group_scores) in enumerate(zip(groups, scores, strict=True))
        for completion, score in zip(group.completions, group_scores, strict=True)
    ]
