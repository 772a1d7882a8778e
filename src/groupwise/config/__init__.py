"""The one schema. It gives the recipe format, the flags, `--help` and the reference page.

Options are flat, so each has one name in a recipe, on the command line and in Python. They are
declared in sections, and a module takes the section it needs as its argument's type.
"""

from typing import Any, Literal, Self, get_args, get_origin

from pydantic import ValidationError, model_validator
from pydantic.fields import FieldInfo

from groupwise.config.presets import overridden, preset_of
from groupwise.config.sections import (
    SECTIONS,
    AssistantOptions,
    CurriculumOptions,
    DataOptions,
    EvalOptions,
    MemoryOptions,
    ModelOptions,
    ObjectiveOptions,
    OptimizerOptions,
    PromptOptions,
    RewardOptions,
    RunOptions,
    SamplingOptions,
    ScaleOptions,
    Section,
    TagOptions,
    TaskOptions,
    TuningOptions,
)
from groupwise.errors import UsageError, suggestion

__all__ = [
    "SECTIONS",
    "AssistantOptions",
    "Config",
    "CurriculumOptions",
    "DataOptions",
    "EvalOptions",
    "MemoryOptions",
    "ModelOptions",
    "ObjectiveOptions",
    "OptimizerOptions",
    "PromptOptions",
    "RewardOptions",
    "RunOptions",
    "SamplingOptions",
    "ScaleOptions",
    "Section",
    "TagOptions",
    "TaskOptions",
    "TuningOptions",
    "choices",
]


class Config(
    ScaleOptions,
    MemoryOptions,
    EvalOptions,
    TuningOptions,
    ObjectiveOptions,
    OptimizerOptions,
    TagOptions,
    PromptOptions,
    SamplingOptions,
    CurriculumOptions,
    AssistantOptions,
    TaskOptions,
    RewardOptions,
    RunOptions,
    DataOptions,
    ModelOptions,
):
    """Every option of a run, as keywords. A mistake raises `UsageError`."""

    _resumed_dtype: str | None = None

    def __init__(self, /, **options: Any) -> None:
        if options.get("epochs") is not None and "steps" in options:
            raise UsageError("steps and epochs both set the run's length. Give one of them.")
        try:
            super().__init__(**preset_of(options) | options)
        except ValidationError as error:
            raise UsageError("\n".join(map(_explain, error.errors()))) from None

    def replace(self, **options: Any) -> "Config":
        """A copy with some options changed."""
        current = {name: value for name, value in self if name != "steps" or not self.epochs}
        changed = Config(**overridden(current, options))
        changed._resumed_dtype = self._resumed_dtype
        return changed

    @property
    def resumed_dtype(self) -> str | None:
        """What `dtype=auto` has meant in the run that is being resumed. It is no option."""
        return self._resumed_dtype

    def resuming_in(self, dtype: str | None) -> "Config":
        resumed = self.replace()
        resumed._resumed_dtype = dtype
        return resumed

    def differing(self, *names: str) -> list[str]:
        """Those of the named options that are neither at their defaults nor the preset's."""
        preset, fields = preset_of(dict(self)), Config.model_fields
        return [n for n in names if getattr(self, n) not in (fields[n].default, preset.get(n, ...))]

    @model_validator(mode="before")
    @classmethod
    def _choices_in_any_case(cls, options: dict[str, Any]) -> dict[str, Any]:
        return options | {
            name: value.strip().lower()
            for name, value in options.items()
            if isinstance(value, str) and name in cls.model_fields
            if choices(cls.model_fields[name])
        }

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.group_size < 2:
            raise ValueError(
                f"group_size is {self.group_size}, but GRPO learns by comparing the completions "
                "of one prompt. Use 2 or more; 8 is usual."
            )
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(
                f"reward_weights has {len(self.reward_weights)} values for {len(self.rewards)} "
                "rewards. Give one weight for each reward."
            )
        if self.prompt_template is not None and "{prompt}" not in self.prompt_template:
            raise ValueError("prompt_template needs {prompt} where the problem's text goes.")
        if self.chat_template is not None and "messages" not in self.chat_template:
            raise ValueError(
                "chat_template never reads `messages`. Give Jinja text, not a file's name."
            )
        if (ends := self.curriculum_steps) is not None and (
            ends != sorted(set(ends)) or len(self.curriculum_difficulties) - len(ends) not in (0, 1)
        ):
            raise ValueError(
                "curriculum_steps needs a rising step for each difficulty but the last."
            )
        if self.resume and self.output is None:
            raise ValueError("resume needs output: the folder of the run to continue.")
        return self

    @model_validator(mode="after")
    def _options_take_effect(self) -> Self:
        adapter = ("lora_rank", "lora_alpha", "lora_targets", "lora_dropout", "adapter")
        stages = ("curriculum_difficulties", "curriculum_steps", "curriculum_pass_rate")
        needs = [
            (stages, self.curriculum, "curriculum"),
            (("curriculum_steps",), not self.curriculum_pass_rate, "curriculum_pass_rate unset"),
            ((*adapter, "quantization"), self.tuning != "full", "tuning to be lora or dora"),
            (("device", "fast_path", "cpu_kernels"), self.backend != "mlx", "backend=pytorch"),
            (("sharding",), self.backend != "mlx", "backend=pytorch"),
            (("quantization",), self.sharding == "none", "sharding=none"),
            (("fast_path",), self.sharding == "none", "sharding=none"),
            (("importance_cap", "overlap_sampling"), self.uses_servers, "sampler_urls"),
            (("vllm_command",), self.splits_devices, "a sampler_devices_fraction below 1"),
            (("epsilon",), self.surrogate == "clip", "surrogate=clip; cispo has no lower bound"),
            (("dynamic_sampling_rounds",), self.dynamic_sampling, "dynamic_sampling"),
            (("mlx_adapter",), self.tuning != "full", "tuning to be lora or dora"),
            (("eval_samples",), self.eval_preset != "greedy", "an eval_preset that samples"),
            (("patience",), self.eval_every > 0, "eval_every to be above 0"),
            (("wandb_project",), "wandb" in self.trackers, "trackers=wandb"),
        ]
        if self.reference_model is not None and not self.uses_reference:
            raise ValueError("reference_model would never run. Set beta above 0, or max_kl.")
        for names, met, need in needs:
            for name in () if met else self.differing(*names):
                raise ValueError(f"{name} needs {need}. Change one of them.")
        return self


def choices(field: FieldInfo) -> tuple[str, ...]:
    """The words that an option can be, if it is one of a few."""
    kinds = (field.annotation, *get_args(field.annotation))
    if list in map(get_origin, kinds):
        return ()
    return tuple(word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind))


def _explain(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return str(message)
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        hint = suggestion(name, Config.model_fields) or " `groupwise train --help` lists them."
        return f"There is no option {name!r}.{hint}"
    if name.endswith(("_url", "_urls", "_env")):  # What was given may be a secret.
        return f"{name} cannot be that: {message[0].lower()}{message[1:]}."
    return f"{name} cannot be {problem['input']!r}: {message[0].lower()}{message[1:]}."
