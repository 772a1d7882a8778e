"""What is exported or merged: one of a run's sets of weights, an adapter or a model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from groupwise.backends import load_backend
from groupwise.backends.framework import is_mlx_quantized
from groupwise.config import Config, ModelSpec, TuningOptions
from groupwise.config.recipe import IN_MEMORY
from groupwise.data.images.markers import MARKER
from groupwise.data.templates import around_images, names_columns, with_image_marks
from groupwise.errors import UsageError
from groupwise.export.images import ImagePlace, image_place
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.rendering import Renderer
from groupwise.runs import lineage
from groupwise.runs.checkpoints import Checkpoints
from groupwise.runs.folder import RunFolder, result_name
from groupwise.runs.manifest import CARRIED, quantizes_without_pytorch
from groupwise.runs.resolve import resolve
from groupwise.runs.scorecard import Scorecard, best_note
from groupwise.tasks.registry import task_instruction, task_instructions


@dataclass(frozen=True)
class Source:
    spec: ModelSpec
    """Loads the weights, and has the prompt that they were trained with."""
    line: lineage.Lineage
    """The runs that trained the weights. If `run` is set, it is the last."""
    start: ModelSpec | None = None
    """Loads the model as training found it, where that is known."""
    run: RunFolder | None = None
    recipe: Config | None = None
    step: int | None = None
    in_checkpoint: bool = False
    """Until it is `unpacked`, `spec` loads only where training began."""
    column_template: str | None = None
    """A `prompt_template` that is filled from a row's columns, which the card's code spells out.
    The chat template holds it only if that column is the image's."""
    notes: tuple[str, ...] = ()
    """What the user of these weights has to supply, since no file of an export can hold it."""
    image_place: ImagePlace | None = None
    """None unless the weights are a run's, and that run had images."""

    @property
    def title(self) -> str:
        if not self.run:
            return self.line.name
        return f"{self.line.name}, which started from {self.line.links[-1].start}"

    @property
    def scorecard(self) -> Scorecard:
        return self.line.links[-1].scorecard if self.run else Scorecard()

    def unpacked(self, folder: Path) -> "Source":
        """A checkpoint becomes a result in `folder`, by the code that would resume and save it."""
        recipe = self.recipe
        if not (self.in_checkpoint and self.run and recipe and self.step is not None):
            return self
        tuning = recipe.model_dump(include=set(TuningOptions.model_fields), exclude_unset=True)
        learner = load_backend(Config(**dict(self.spec), **tuning)).learner
        Checkpoints(self.run.path / "checkpoints").load(self.step, learner)
        folder.mkdir()
        learner.save_result(folder)
        tokenizer = self.spec.tokenizer or self.spec.model
        spec = self.spec.replace(**{result_name(recipe): folder}, tokenizer=tokenizer)
        return replace(self, spec=spec, in_checkpoint=False)


def find_source(
    name: str, checkpoint: str | None = None, base: str | None = None, task: str | None = None
) -> Source:
    """`name` is a run, a folder within one, a model's or an adapter's folder, or a Hub name."""
    path, resolved = Path(name).expanduser(), resolve(name)
    run, named = resolved.run, resolved.weights
    if named and checkpoint:
        raise UsageError(f"{name} already names the weights. Leave --checkpoint out.")
    if run:
        return _of_run(run, named or checkpoint or "final", base, task)
    if checkpoint or task:
        raise UsageError(f"--checkpoint and --task need a run, and {name} has no run.json.")
    could_be_on_hub = len(path.parts) in (1, 2) and not Path(path.parts[0]).exists()
    if not (path.is_dir() or could_be_on_hub):
        raise UsageError(f"There is no folder {name}. Give a run, a model or an adapter.")
    spec = resolved.spec(base)
    if base and not spec.adapter:
        raise UsageError(f"--model is for an adapter's base, but {name} is none. Leave it out.")
    spec = _exactly(spec)
    if not spec.adapter:
        return Source(spec, lineage.of_name(spec.model))
    line = lineage.with_adapter(lineage.of_name(spec.model), lineage.of_name(spec.adapter))
    return Source(spec, line, spec.replace(adapter=None))


def _exactly(spec: ModelSpec) -> ModelSpec:
    """Return the spec in plain float32, in which models differ only by their weights."""
    if quantizes_without_pytorch(spec) or is_mlx_quantized(spec.model):
        return spec.replace(backend="mlx", dtype="float32")
    return spec.replace(backend="pytorch", device="cpu", dtype="float32", fast_path=False)


def _of_run(run: RunFolder, checkpoint: str, base: str | None, task: str | None) -> Source:
    recipe = run.config
    names = (*CARRIED, "model", "adapter", "tokenizer")
    start = ModelSpec(**{name: getattr(recipe, name) for name in names})
    if task and recipe.system_prompt:
        raise UsageError("The run gave every task the same system_prompt. Leave --task out.")
    system_prompt = recipe.system_prompt or task_instruction(run, task)
    start = _exactly(start.replace(model=base or recipe.model, system_prompt=system_prompt))
    column_template, place = None, image_place(run)
    places_images = place and MARKER in (start.prompt_template or "")
    if places_images or names_columns(start.prompt_template, run.record["columns"]):
        template = start.prompt_template or ""
        column_template = with_image_marks(template, recipe.columns) if place else template
        around = around_images(template, recipe.columns)
        start = start.replace(prompt_template=None if around == template else around)

    in_checkpoint = checkpoint not in ("final", "best")
    needs_base = in_checkpoint or recipe.tuning != "full"
    changed = lineage.changed_since_start(run, model=start.model)
    if needs_base and start.model == IN_MEMORY:
        raise UsageError(
            f"The run in {run.path} was given its model in Python. Save that model, and give its "
            "folder to `groupwise export` as --model."
        )
    if needs_base and "model" in changed and not base:
        raise UsageError(
            f"The files of {recipe.model} have changed since the run in {run.path} trained on it. "
            "Give the original to `groupwise export` as --model, or give this one to use it anyway."
        )

    step = _step(run, checkpoint)
    line = lineage.of_weights(run, step, is_best=checkpoint == "best")
    if needs_base and "model" in changed:
        line = _on_another_base(line, lineage.of_name(start.model))
    if in_checkpoint:
        spec = start = _as_it_would_resume(start, recipe)
    else:
        folder = run.best if checkpoint == "best" else run.path / result_name(recipe)
        spec = start.replace(**{result_name(recipe): folder}, tokenizer=folder)
    return Source(
        spec,
        line,
        start=None if changed or start.model == IN_MEMORY else start,
        run=run,
        recipe=recipe,
        step=step,
        in_checkpoint=in_checkpoint,
        column_template=column_template,
        notes=tuple(_notes(run, task, None if start.prompt_template else column_template)),
        image_place=place,
    )


def _as_it_would_resume(start: ModelSpec, recipe: Config) -> ModelSpec:
    start = start.replace(tokenizer=None if start.tokenizer == IN_MEMORY else start.tokenizer)
    if not recipe.has_episodes:
        return start
    # A result's tokenizer has the template that writes calls.
    ToolProtocol(renderer := Renderer(start), frozenset())
    return start.replace(chat_template=renderer.template)


def _on_another_base(line: lineage.Lineage, base: lineage.Lineage) -> lineage.Lineage:
    """Return the line without the last run's scores, which other weights earned."""
    verdict = (
        f"These weights were not evaluated: their base, {base.name}, has other files than the "
        "model that the run trained on."
    )
    own = replace(line.links[-1], scorecard=Scorecard(verdict))
    return replace(line, links=(*line.links[:-1], own))


def _notes(run: RunFolder, task: str | None, column_template: str | None) -> Iterator[str]:
    recipe = run.config
    if column_template:
        yield (
            "prompt_template is filled from a row's columns, which no chat template can do. Give "
            f"the export whole prompts, in this form: {column_template!r}"
        )
    if not recipe.system_prompt and len(tasks := task_instructions(run)) > 1:
        yield (
            f"The run had the tasks {', '.join(tasks)}. The chat template has the system prompt of "
            f"{task or next(iter(tasks))}, and `groupwise export --task` chooses another."
        )
    if recipe.has_episodes:
        harness = "with tools or an environment" if recipe.agent is None else "inside an agent"
        yield f"It was trained and scored {harness}, which you must supply."


def _step(run: RunFolder, checkpoint: str) -> int:
    if checkpoint == "best":
        return int(best_note(run)["step"])
    if checkpoint == "final":
        if not (run.path / "summary.json").exists():  # A resumed run still has its earlier result.
            raise UsageError(
                f"The run in {run.path} has not finished. Export it with --checkpoint latest or "
                "best."
            )
        return int(run.summary["steps"])
    steps = Checkpoints(run.path / "checkpoints").steps()
    if checkpoint == "latest" and steps:
        return steps[-1]
    number = checkpoint.removeprefix("step-")
    if not (number.isdecimal() and int(number) in steps):
        kept = ["latest", *map(str, steps)] if steps else []
        raise UsageError(
            f"The run in {run.path} has no checkpoint {checkpoint!r}. Choose from "
            f"{', '.join(['final', 'best', *kept])}."
        )
    return int(number)
