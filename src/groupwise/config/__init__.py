"""The one schema. It gives the recipe format, the flags, `--help` and the reference page.

Options are flat, so each has one name in a recipe, on the command line and in Python. They are
declared in sections, and a module takes the section it needs as its argument's type.
"""

from typing import Any, Self

from pydantic import model_validator

from groupwise.config.address import Address
from groupwise.config.presets import overridden, preset_of
from groupwise.config.sections import (
    SECTIONS,
    AssistantOptions,
    CurriculumOptions,
    DataOptions,
    EpisodeOptions,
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
    TeacherOptions,
    TuningOptions,
    WarmUpOptions,
    options_with,
)
from groupwise.config.spec import (
    AnswerSpec,
    DataSpec,
    Dependency,
    GraderSpec,
    LearnerSpec,
    ModelSpec,
    ToolSpec,
    VllmSpec,
    choices,
)
from groupwise.config.traits import Trait
from groupwise.config.values import MOST_PER_STEP
from groupwise.errors import UsageError, suggestion

__all__ = [
    "SECTIONS",
    "SET_GRADING",
    "AnswerSpec",
    "AssistantOptions",
    "Config",
    "CurriculumOptions",
    "DataOptions",
    "DataSpec",
    "EpisodeOptions",
    "EvalOptions",
    "GraderSpec",
    "LearnerSpec",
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
    "TeacherOptions",
    "ToolSpec",
    "Trait",
    "TuningOptions",
    "VllmSpec",
    "WarmUpOptions",
    "choices",
    "defaults",
    "options_with",
]

SET_GRADING = (*RewardOptions.model_fields, "metric", *options_with(Trait.TASK))
"""The options that decide how a held-out set is graded."""
SET_OPTIONS = (
    *("data", "eval_split", "columns", "data_encoding", "eval_size", "eval_max_completion_length"),
    *("system_prompt", "prompt_template", "response_format", *SET_GRADING),
)
"""The options that one of `eval_sets` may set for itself."""
DRAWN_BY_ENVIRONMENT = "generated:episodes"
"""The `data` of an environment that was given none: blank rows."""


class Config(
    LearnerSpec,
    VllmSpec,
    EvalOptions,
    CurriculumOptions,
    RunOptions,
    GraderSpec,
    DataSpec,
):
    """Every option of a run, as keywords. A mistake raises `UsageError`."""

    def __init__(self, /, **options: Any) -> None:
        if options.get("epochs") is not None and "steps" in options:
            raise UsageError("steps and epochs both set the run's length. Give one of them.")
        super().__init__(**preset_of(options) | _implied(options))

    def replace(self, **options: Any) -> "Config":
        """Return a copy with some options changed."""
        current = {name: value for name, value in self if name != "steps" or not self.epochs}
        for name in {"lora_rank", "loss_normalization"} - self.model_fields_set:
            del current[name]  # An adapter or an agent may then decide it.
        changed = Config(**overridden(current, options))
        # What the user left unset stays so, since an earlier run or `train` may yet decide it.
        changed.model_fields_set.difference_update(
            current.keys() - self.model_fields_set - options.keys()
        )
        return changed.with_auto_dtype(self._auto_dtype)

    def for_set(self, name: str) -> "Config":
        """Return the config for one of `eval_sets`: its options, and its data as `eval_data`."""
        overrides = dict(self.eval_sets[name])
        for option in overrides.keys() - set(SET_OPTIONS):
            hint = suggestion(option, SET_OPTIONS) or f" It can have: {', '.join(SET_OPTIONS)}."
            raise UsageError(f"The held-out set {name} cannot have {option!r}.{hint}")
        if (data := overrides.pop("data", None)) is None:
            raise UsageError(f"The held-out set {name} has no data. Give it a file.")
        reset = ["eval_split", "eval_sets", "holdout"]
        if "rewards" in overrides:
            reset += ["reward_weights", "metric", "component_weights", "embedding_model"]
        return self.replace(**defaults(*reset) | overrides, eval_data=data)

    @property
    def auto_dtype(self) -> str | None:
        # On a CPU, vLLM and full tuning run in float32, and a separate reference has to match.
        is_bound = self.uses_servers or self.tuning == "full"
        return self._auto_dtype or ("float32" if is_bound else None)

    @property
    def leaves_length(self) -> bool:
        return super().leaves_length and self.curriculum_steps is None

    @property
    def leaves_warm_up(self) -> bool:
        return super().leaves_warm_up and self.teacher is None

    def with_defaults_set(self) -> "Config":
        """Return a copy for which `train` chooses nothing, since every option counts as set."""
        names = {*options_with(Trait.CHOSEN)} - ({"steps"} if self.epochs else set())
        return self.model_copy(update={name: getattr(self, name) for name in names})

    @property
    def splits_devices(self) -> bool:
        """Whether the host's devices are split between the trainer and vLLM."""
        return super().splits_devices and not self.is_spmd

    @property
    def secrets(self) -> dict[str, str]:
        """The environment variables that give a saved copy of this config its secrets back."""
        values = [value for _, value in self] + self.sampler_urls
        values += [value for options in self.eval_sets.values() for value in options.values()]
        addresses = (value for value in values if isinstance(value, Address))
        return {name: secret for address in addresses for name, secret in address.secrets.items()}

    def differing(self, *names: str) -> list[str]:
        """Return those of the named options that have neither their default nor the preset's."""
        preset, fields = preset_of(dict(self)), Config.model_fields
        return [n for n in names if getattr(self, n) not in (fields[n].default, preset.get(n, ...))]

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.group_size < 2:
            raise ValueError(
                f"group_size is {self.group_size}, but GRPO learns by comparing the completions "
                "of one prompt. Use 2 or more; 8 is usual."
            )
        if (completions := self.groups_per_step * self.group_size) > MOST_PER_STEP:
            raise ValueError(
                f"A step would have {completions:,} completions, and the limit is "
                f"{MOST_PER_STEP:,}. Lower prompts_per_step or group_size."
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
        for name in self.eval_sets:
            self.for_set(name)
        if self.sft_steps == 0 and self.has_warm_up:
            raise ValueError("sft_steps=0 means no warm-up. Leave sft_epochs and sft_data unset.")
        if self.sft_steps and self.sft_epochs:
            raise ValueError("sft_steps and sft_epochs both set the warm-up's length. Give one.")
        if not (self.steps or self.has_warm_up):
            raise ValueError("steps cannot be 0 without a warm-up. Raise it, or give sft_epochs.")
        if self.teacher_url and self.temperature != 1:
            raise ValueError("A server scores tokens only at temperature 1. Leave that unset.")
        if self.holdout and self.eval_data is not None:
            raise ValueError("holdout and eval_data both give the held-out problems. Give one.")
        if self.resume and self.output is None:
            raise ValueError("resume needs output: the folder of the run to continue.")
        return self

    @model_validator(mode="after")
    def _options_take_effect(self) -> Self:
        """Refuse an option that the others would leave with no effect."""
        adapter = ("lora_rank", "lora_alpha", "lora_targets", "lora_dropout", "adapter")
        stages = ("curriculum_difficulties", "curriculum_steps", "curriculum_pass_rate")
        has_agent = self.agent is not None
        tools = ("tools", "environment", "mcp_server", "max_tool_output")
        prompting = ("system_prompt", "prompt_template", "response_format")
        dependencies: list[Dependency] = [
            (stages, self.curriculum, "curriculum"),
            (("curriculum_steps",), not self.curriculum_pass_rate, "curriculum_pass_rate unset"),
            ((*adapter, "quantization"), self.tuning != "full", "tuning to be lora or dora"),
            (("lora_experts",), self.tuning == "lora", "tuning=lora"),
            (("lora_experts",), not self.lora_dropout, "lora_dropout=0"),
            (("lora_experts",), self.sharding == "none", "sharding=none"),
            (("lora_experts",), not self.mlx_adapter, "mlx_adapter to be off"),
            (("quantization",), self.sharding == "none", "sharding=none"),
            (("fast_path",), self.sharding == "none", "sharding=none"),
            (("importance_cap", "overlap_sampling"), self.uses_servers, "sampler_urls"),
            (("vllm_command",), self.splits_devices, "a sampler_devices_fraction below 1"),
            (("epsilon",), self.surrogate == "clip", "surrogate=clip; cispo has no lower bound"),
            (("dynamic_sampling_rounds",), self.dynamic_sampling, "dynamic_sampling"),
            (("mlx_adapter",), self.tuning != "full", "tuning to be lora or dora"),
            (("eval_samples",), self.eval_preset != "greedy", "an eval_preset that samples"),
            (("patience",), self.eval_every > 0, "eval_every to be above 0"),
            (("sft_learning_rate", "sft_batch_size"), self.has_warm_up, "sft_steps or sft_epochs"),
            (("teacher",), self.steps, "steps to be above 0"),
            (("teacher",), not self.dynamic_sampling, "dynamic_sampling to be off"),
            (("teacher_weight",), self.teacher is not None, "teacher"),
            ((*tools, *prompting), not has_agent, "a run without an agent, which brings its own"),
            (("agent_processes",), has_agent, "agent"),
            (("max_tool_output",), self.has_episodes, "tools, an environment or mcp_server"),
            (("max_turns", "tool_timeout"), self.has_episodes, "tools, an environment or an agent"),
            (("overlap_sampling",), not self.has_episodes, "a run without episodes"),
            (("response_format",), not self.has_episodes, "a run without tools or an environment"),
            (("response_format",), not self.uses_servers, "a run without vLLM servers"),
            (("response_format",), self.teacher is None, "a run without a teacher"),
            (("wandb_project",), "wandb" in self.trackers, "trackers=wandb"),
        ]
        if self.reference_model is not None and not self.uses_reference:
            raise ValueError("reference_model would never run. Set beta above 0, or max_kl.")
        self._require(dependencies)
        return self


def _implied(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with the data and rewards that a teacher or an environment implies."""
    if (factory := options.pop("environment_factory", None)) is not None:
        options["environment"] = factory
    if options.get("teacher") is not None and options.get("rewards") in ([], (), "", "[]"):
        options |= {"rewards": ["accuracy"], "reward_weights": [0]}  # Measured, but not paid.
    if isinstance(data := options.get("data"), str) and data.startswith("reasoning-gym:"):
        options.setdefault("rewards", ["reasoning_gym"])
    if options.get("environment") is not None:
        options.setdefault("rewards", ["environment"])
        options["data"] = DRAWN_BY_ENVIRONMENT if data is None else data
    return options


def defaults(*names: str) -> dict[str, Any]:
    """Return the named options' defaults, by name."""
    return {name: Config.model_fields[name].default for name in names}
