"""The sets of sections that one part needs, such as a model, a learner or the grader.

`Config` inherits from all of them, so a whole config can be passed wherever one is asked for.
"""

import re
from collections.abc import Iterable
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import PositiveInt, ValidationError, model_validator
from pydantic.fields import FieldInfo

from groupwise.config.backends import unsupported_options
from groupwise.config.sections import (
    SECTIONS,
    AssistantOptions,
    DataOptions,
    EpisodeOptions,
    MemoryOptions,
    ModelOptions,
    ObjectiveOptions,
    OptimizerOptions,
    PromptOptions,
    RewardOptions,
    SamplingOptions,
    ScaleOptions,
    TagOptions,
    TaskOptions,
    TeacherOptions,
    TuningOptions,
    WarmUpOptions,
    options_with,
)
from groupwise.config.traits import Trait
from groupwise.errors import UsageError, suggestion

ROOM_TO_FINISH = 512

_FIELD = r"\{prompt\}|(?<![a-zA-Z}])\{[^\W\d][\w. -]*\}"

Dependency = tuple[tuple[str, ...], object, str]
"""Some options, whether what they depend on is there, and its description."""


class ModelSpec(MemoryOptions, TagOptions, PromptOptions, SamplingOptions, ModelOptions):
    """The options that load and prompt a model: all that a judge, a reference or an export has."""

    eval_max_completion_length: PositiveInt | None = None
    _auto_dtype: str | None = None

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise UsageError("\n".join(map(_explain, error.errors()))) from None

    def replace(self, **options: Any) -> "ModelSpec":
        """Return a copy with some options changed."""
        current = {name: getattr(self, name) for name in ModelSpec.model_fields}
        return ModelSpec(**current | options).with_auto_dtype(self.auto_dtype)

    def differing(self, *names: str) -> list[str]:
        """Return those of the named options that are not at their defaults."""
        return [n for n in names if getattr(self, n) != type(self).model_fields[n].default]

    @property
    def auto_dtype(self) -> str | None:
        """The type that `dtype=auto` must mean on a CPU, or None to go by the CPU's features."""
        return self._auto_dtype

    @property
    def has_episodes(self) -> bool:
        return False

    def with_auto_dtype(self, dtype: str | None) -> Self:
        pinned = self.model_copy()
        pinned._auto_dtype = dtype
        return pinned

    @property
    def answer_budget(self) -> int:
        """Tokens for an evaluated answer. Cutting the baseline short would flatter any training."""
        return self.eval_max_completion_length or max(self.max_completion_length, ROOM_TO_FINISH)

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
    def _model_options_agree(self) -> Self:
        if self.prompt_template is not None and not re.search(_FIELD, self.prompt_template):
            raise ValueError(
                "prompt_template needs {prompt}, or a column, where the problem's text goes. "
                'For rows that have an image and no question, write it as "{image}Your question".'
            )
        if self.chat_template is not None and "messages" not in self.chat_template:
            raise ValueError(
                "chat_template never reads `messages`. Give Jinja text, not a file's name."
            )
        self._require([(("stop",), self.response_format is None, "response_format to be unset")])
        self._require(
            ((option,), False, f"backend={' or '.join(backends)}")
            for option, backends in unsupported_options(self.backend).items()
            if option in type(self).model_fields
        )
        return self

    def _require(self, dependencies: Iterable[Dependency]) -> None:
        """Refuse an option that is set, if what it depends on is missing."""
        for names, is_met, description in dependencies:
            for name in () if is_met else self.differing(*names):
                raise ValueError(f"{name} needs {description}. Change one of them.")


class LearnerSpec(
    ScaleOptions, TuningOptions, ObjectiveOptions, WarmUpOptions, OptimizerOptions, SamplingOptions
):
    """The options that say which weights train, on what loss, and with what optimiser.

    The loss is taken at the sampling `temperature`, and `seed` draws a new adapter and its dropout.
    """

    @property
    def leaves_length(self) -> bool:
        """Whether `train` is to choose how long the run is."""
        return self.leaves("steps") and self.epochs is None

    @property
    def leaves_warm_up(self) -> bool:
        """Whether `train` is to choose if the run warms up. A given length or rate is the run's."""
        is_open = self.leaves_length and self.leaves("learning_rate")
        return is_open and self.sft_steps is None and not self.has_warm_up


class VllmSpec(ScaleOptions, TuningOptions, AssistantOptions, SamplingOptions, ModelOptions):
    """The options that give vLLM servers their devices, start them, and sample from them."""


class ToolSpec(TaskOptions, EpisodeOptions):
    """The options that open an episode's tools and environments, with the sandbox they use."""


class DataSpec(EpisodeOptions, DataOptions, PromptOptions):
    """The options that turn rows into problems.

    `prompt_template` may name columns, and with an `environment` a row needs no prompt.
    """


class AnswerSpec(RewardOptions, TagOptions):
    """The options that find a reply's answer, and compare it with the gold one."""


class GraderSpec(TeacherOptions, AssistantOptions, ToolSpec, AnswerSpec, ModelSpec):
    """The options that build the rewards, with the judges and the sandbox that they use."""


def has_users_code(options: DataSpec) -> bool:
    """Return whether a reward or a tool is the user's own, and so may need any column of a row."""
    rewards = options.rewards if isinstance(options, RewardOptions) else ()
    has_own_reward = any(callable(reward) or ".py:" in reward for reward in rewards)
    return bool(has_own_reward or options.tools or options.mcp_server)


def choices(field: FieldInfo) -> tuple[str, ...]:
    """Return the words that an option may be, or none if it is not a choice among words."""
    kinds = (field.annotation, *get_args(field.annotation))
    if list in map(get_origin, kinds):
        return ()
    return tuple(word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind))


def _explain(problem: Any) -> str:
    """Return one of Pydantic's errors as a sentence that names the option."""
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return str(message)
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        known = [option for section in SECTIONS for option in section.model_fields]
        hint = suggestion(name, known) or " `groupwise train --help` lists them."
        return f"There is no option {name!r}.{hint}"
    if name in options_with(Trait.PRIVATE):
        return f"{name} cannot be that: {message[0].lower()}{message[1:]}."
    return f"{name} cannot be {problem['input']!r:.200}: {message[0].lower()}{message[1:]}."
