"""The one schema. It gives the recipe format, the flags, `--help` and the reference page.

Options are flat, so each has one name in a recipe, on the command line and in Python. They are
declared in sections, and a module takes the section it needs as its argument's type.
"""

from typing import Any, Self

from pydantic import model_validator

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
    options_with,
)
from groupwise.config.spec import ModelSpec, Need, choices
from groupwise.config.traits import Trait
from groupwise.errors import UsageError

__all__ = [
    "SECTIONS",
    "AssistantOptions",
    "Config",
    "CurriculumOptions",
    "DataOptions",
    "EvalOptions",
    "MemoryOptions",
    "ModelOptions",
    "ModelSpec",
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
    "Trait",
    "TuningOptions",
    "choices",
    "defaults",
    "options_with",
]


class Config(
    ScaleOptions,
    EvalOptions,
    TuningOptions,
    ObjectiveOptions,
    OptimizerOptions,
    CurriculumOptions,
    AssistantOptions,
    TaskOptions,
    RewardOptions,
    RunOptions,
    DataOptions,
    ModelSpec,
):
    """Every option of a run, as keywords. A mistake raises `UsageError`."""

    def __init__(self, /, **options: Any) -> None:
        if options.get("epochs") is not None and "steps" in options:
            raise UsageError("steps and epochs both set the run's length. Give one of them.")
        super().__init__(**preset_of(options) | options)

    def replace(self, **options: Any) -> "Config":
        """A copy with some options changed."""
        current = {name: value for name, value in self if name != "steps" or not self.epochs}
        return Config(**overridden(current, options)).with_auto_dtype(self._auto_dtype)

    @property
    def auto_dtype(self) -> str | None:
        # On a CPU, vLLM and full tuning run in float32, and a separate reference has to match.
        is_bound = self.uses_servers or self.tuning == "full"
        return self._auto_dtype or ("float32" if is_bound else None)

    def differing(self, *names: str) -> list[str]:
        """Those of the named options that are neither at their defaults nor the preset's."""
        preset, fields = preset_of(dict(self)), Config.model_fields
        return [n for n in names if getattr(self, n) not in (fields[n].default, preset.get(n, ...))]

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
        needs: list[Need] = [
            (stages, self.curriculum, "curriculum"),
            (("curriculum_steps",), not self.curriculum_pass_rate, "curriculum_pass_rate unset"),
            ((*adapter, "quantization"), self.tuning != "full", "tuning to be lora or dora"),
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
        self._require(needs)
        return self


def defaults(*names: str) -> dict[str, Any]:
    return {name: Config.model_fields[name].default for name in names}
