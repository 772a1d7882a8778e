"""What a run shows as it goes: a live panel on a terminal, and plain lines anywhere else."""

import logging
import math
import re
import shlex
import time
from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from groupwise.config import DRAWN_BY_ENVIRONMENT, Config
from groupwise.errors import printable
from groupwise.runs.folder import RunFolder, read_log, result_name
from groupwise.runs.forecast import Forecast
from groupwise.runs.wording import (
    describe_best,
    describe_comparisons,
    describe_each_reward,
    describe_evaluation,
    describe_labels,
    describe_lenient,
    explain_step,
)
from groupwise.types import Progress

HEARTBEAT_SECONDS = 20.0
WARM_UP_LINES = 40


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02d}m"
    return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"


class Display(logging.Handler):
    """While entered, it also shows Groupwise's warnings."""

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(logging.WARNING)
        self._console = Console(stderr=stderr, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._step = self._steps = self._stage_end = 0
        self._config = Config()
        self._forecast = Forecast(self._config, 0, 1.0)
        self._held_out: Mapping[str, Any] | None = None
        self._has_explained = False
        self._label, self._tokens, self._fraction = "", 0, 0.0
        self._unit = ""
        self._first_advance = 0.0, 0.0
        """When a phase first moved, and how far. The time before that went into its prompts."""
        self._phase_began = self._step_began = self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        logging.getLogger("groupwise").addHandler(self)
        if self._console.is_interactive:
            self._live = Live(console=self._console, get_renderable=self._panel, transient=True)
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("groupwise").removeHandler(self)
        if self._live:
            self._live.stop()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(f"Warning: {record.getMessage()}", "yellow")

    def say(self, line: str, style: str = "") -> None:
        self._console.print(Text(printable(line), style))
        self._last_line = time.monotonic()

    def facts(self, **facts: str) -> None:
        for name, fact in facts.items():
            self.say(f"{name:<7} {fact}")

    def block(self, title: str, text: str) -> None:
        """Show a prompt or a reply, set off so that it cannot pass for Groupwise's own words."""
        self.say(f"\n{title}", "bold")
        self.say("\n".join(f"  | {line}" for line in text.split("\n")))

    def expect(self, config: Config, forecast: Forecast) -> None:
        """Take the options of the run whose steps are to be shown, and its forecast."""
        self._config, self._forecast = config, forecast

    def begin(self, step: int, steps: int) -> None:
        """Start showing a run of `steps` steps, of which `step` are done."""
        self._step, self._steps, self._step_began = step, steps, time.monotonic()
        if step:
            self.say(f"Resuming after step {step}.")

    def begin_stage(self, last_step: int) -> None:
        self._stage_end = last_step

    def phase(self, label: str, unit: str = "tokens") -> Progress:
        """Start showing a phase, and return the callback that moves it."""
        self._unit = unit
        self._label, self._tokens, self._fraction = label, 0, 0.0
        self._phase_began = time.monotonic()
        return self._advance

    def step(self, metrics: Mapping[str, Any]) -> None:
        self._step, self._step_began = metrics["step"], time.monotonic()
        self._forecast.add_step(metrics)
        if metrics.get("sft"):
            self._say_warm_up(metrics)
        else:
            self._say_step(metrics)

    def _say_warm_up(self, metrics: Mapping[str, Any]) -> None:
        """A warm-up's steps are many and short, so only some get a line."""
        step, last = self._step, self._stage_end
        if step in (1, last) or step % math.ceil(last / WARM_UP_LINES) == 0:
            self.say(
                f"Warm-up {step:>{len(str(last))}}/{last}  loss {metrics['loss']:.3f}  "
                f"{metrics['peak_memory'] / 1e9:.1f} GB  {self._time_left()} left"
            )

    def _say_step(self, metrics: Mapping[str, Any]) -> None:
        formats = {
            "reward": "reward {:.3f}",
            "accuracy": "accuracy {:4.0%}",
            "flat_groups": "flat {:4.0%}",
            "truncated": "cut off {:4.0%}",
            "tokens_per_second": "{:4.0f} tok/s",
        }
        if metrics["metric"] != "accuracy" and "accuracy" not in metrics["rewards"]:
            del formats["accuracy"]
        parts = [text.format(metrics[k]) for k, text in formats.items() if metrics[k] is not None]
        parts += [f"{metrics['peak_memory'] / 1e9:.1f} GB", f"{self._time_left()} left"]
        if metrics["kl"] is not None:
            parts.append(f"KL {metrics['kl']:.4f}")
        if metrics.get("teacher_kl") is not None:
            parts.append(f"KL to the teacher {metrics['teacher_kl']:.3f}")
        self.say(f"Step {self._step:>{len(str(self._steps))}}/{self._steps}  " + "  ".join(parts))
        if not self._has_explained:
            self._has_explained = True
            for line in explain_step(metrics, self._held_out, self._config):
                self.say(f"  {line}", "dim")

    def evaluation(self, metrics: Mapping[str, Any]) -> None:
        self._step_began, self._held_out = time.monotonic(), metrics
        self._forecast.add_evaluation(metrics)
        stage = " (after the warm-up)" * metrics.get("after_sft", False)
        self.say(f"Held out, step {metrics['step']}{stage}: {describe_evaluation(metrics)}", "cyan")
        sets = [
            f"{name}: {describe_evaluation(part)}" for name, part in metrics.get("sets", {}).items()
        ]
        for line in (*describe_lenient(metrics), *describe_each_reward(metrics), *sets):
            self.say(f"  {line}", "cyan")

    def conclude(self, run: RunFolder, config: Config) -> None:
        self._label, summary = "", run.summary
        self.say("")
        if "before" in summary:
            self.facts(Before=describe_evaluation(summary["before"]))
            if summary.get("rl_change"):
                self.facts(**{"Warm-up": describe_evaluation(summary["after_sft"])})
            self.facts(After=describe_evaluation(summary["after"]))
            for kind, line in describe_comparisons(summary):
                self.facts(**{kind: line})
            for line in describe_labels(summary["after"], summary["before"]):
                self.say(f"        {line}")
        self.say(summary["verdict"], "bold")
        if summary["stopped"]:
            self.say(summary["stopped"])
        for diagnosis in summary["diagnoses"]:
            self.say(f"{diagnosis['finding']} {diagnosis['remedy']}", "yellow")
        if advice := summary.get("advice"):
            self.say(advice)
        if best := describe_best(summary):
            self.facts(Best=best)
        asked = ["--image", "FILE"] * run.record["has_images"]
        if not asked or "{prompt}" in (config.prompt_template or "{prompt}"):
            asked.append(_prompt_to_try(run, config))
        kind = "an adapter, which `groupwise export` merges into a whole model"
        kind = "a whole model" if config.tuning == "full" else kind
        self.facts(
            Weights=f"{run.path / result_name(config)}, {kind}",
            Report=str(run.path / "report.html"),
            Next=shlex.join(["groupwise", "generate", "--model", str(run.path), *asked]),
        )

    def _advance(self, tokens: int, fraction: float) -> None:
        if not self._fraction:
            self._first_advance = time.monotonic(), fraction
        self._tokens, self._fraction = tokens, fraction
        if not self._live and time.monotonic() - self._last_line > HEARTBEAT_SECONDS:
            self.say(f"  {self._status()}")

    def _status(self) -> str:
        tokens, fraction = self._tokens, self._fraction
        if not (tokens and fraction):
            return f"{self._label}: {tokens:,} {self._unit}" if tokens else f"{self._label}..."
        elapsed = max(time.monotonic() - self._phase_began, 1e-6)
        status = (
            f"{self._label}: {fraction:.0%}, {tokens:,} {self._unit} at "
            f"{tokens / elapsed:.0f} a second"
        )
        since, first = self._first_advance
        if (done := fraction - first) < 0.01:
            return status
        left = (time.monotonic() - since) * (1 - fraction) / done
        return f"{status}, about {duration(left)} to go"

    def _time_left(self) -> str:
        into_step = min(self._forecast.step_seconds, time.monotonic() - self._step_began)
        return duration(max(0, self._forecast.seconds_left() - into_step))

    def _panel(self) -> RenderableType:
        if not self._label:
            return Group()
        grid = Table.grid(padding=(0, 1))
        grid.add_row(ProgressBar(1, self._fraction, width=16), Text(self._status()))
        if self._steps:
            left = f", {self._time_left()} left" if self._forecast.step_seconds else ""
            done = Text(f"{self._step} of {self._steps} steps{left}")
            grid.add_row(ProgressBar(self._steps, self._step, width=16), done)
        return grid


def _prompt_to_try(run: RunFolder, config: Config) -> str:
    """Return one of the run's prompts, unless an environment would add its text to it again."""
    if config.data == DRAWN_BY_ENVIRONMENT:
        return ""
    if config.environment is None:
        sample = next(read_log(run, "eval_samples" if "before" in run.summary else "samples"), {})
        if isinstance(prompt := sample.get("prompt"), str) and re.fullmatch(r"\w.{,200}", prompt):
            return prompt
    return "Your prompt"
