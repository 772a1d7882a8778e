"""The one schema. It gives the recipe format, the flags, `--help` and the reference page.

Options are flat, so each has one name in a recipe, on the command line and in Python. They are
declared in sections, and a module takes the section it needs as its argument's type.
"""

import io
import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from groupwise.errors import UsageError, suggestion
from groupwise.presets import overridden, preset_of

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def _bytes(value: Any) -> Any:
    if value is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?|)b?", str(value).strip().lower())
    if not match or (size := float(match[1]) * _UNITS[match[2]]) < 10**6:
        raise ValueError("give a size with its unit, such as 8GB or 512MiB")
    return int(size)


def _comma_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return _one_or_more(value)


def _one_or_more(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [item.partition("=") for item in _comma_list(value)]
    if not all(sign for _, sign, _ in pairs):
        raise ValueError("write pairs, such as prompt=Frage,answer=Antwort")
    return {name.strip(): theirs.strip() for name, _, theirs in pairs}


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("name a text encoding, such as utf-8, cp1252 or utf-16-le") from None
    return name


_Commas = BeforeValidator(_comma_list)
_Path = BeforeValidator(_path_as_text)
_Text = Annotated[str, Field(min_length=1)]
_Tag = Annotated[str, Field(pattern=r"^[^<>/\s]+$")]
_Fraction = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelOptions(Section):
    """Model"""

    model: Annotated[Any, _Path] = None
    """A Hub name or a folder. In Python, also a loaded transformers or PEFT model."""
    tokenizer: Annotated[Any, _Path] = None
    """A Hub name, a folder or a loaded tokenizer. Default: the model's."""
    adapter: Annotated[str | None, _Path] = None
    """A PEFT LoRA adapter to start from. The KL reference includes it."""
    backend: Literal["auto", "pytorch"] = "auto"
    """The framework that runs the model."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """auto takes CUDA, then MPS, then the CPU, or where a loaded model already is."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in. Updates always add up in float32. auto is bfloat16 on a GPU
    that has it."""
    quantization: Literal["none", "4bit", "8bit"] = "none"
    """Hold the frozen blocks in bitsandbytes' NF4 or int8, as QLoRA does. Needs the qlora extra."""
    fast_path: bool = True
    """Compute each prompt once per group. When off, the model's own forward pass runs."""
    cpu_kernels: bool = True
    """Compile the fast path's C kernels at start-up, for float32 on a CPU. When off, it uses
    PyTorch's operators alone."""


class MemoryOptions(Section):
    """Memory"""

    memory_limit: Annotated[int | None, BeforeValidator(_bytes)] = None
    """The most that the process may hold on its device, such as 8GB. Default: what is free."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one learning pass. It never changes the result. Default: planned."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass. Default: only when memory requires it."""


class TuningOptions(Section):
    """Tuning"""

    tuning: Literal["lora", "dora", "full"] = "lora"
    """What trains: a LoRA adapter, one with DoRA's magnitudes, or the model's own weights."""
    lora_rank: PositiveInt = 16
    """The rank of each update."""
    lora_alpha: PositiveFloat | None = None
    """Updates are scaled by alpha / rank. Default: twice the rank."""
    lora_layers: PositiveInt | None = None
    """Tune only the last N blocks, with any kind of tuning. Default: all."""
    lora_targets: Annotated[list[_Text] | None, _Commas] = None
    """Layers to tune in each block, such as q_proj,v_proj. Default: all linear layers."""
    lora_dropout: _Fraction = 0.0
    """The share of each adapter's inputs that a step's gradient is taken without. Samples, the
    ratio and the KL come from the whole adapter."""


class DataOptions(Section):
    """Data"""

    data: Annotated[Any, _Path] = None
    """A file (JSONL, JSON, CSV, TSV, xlsx, Parquet, Arrow or text), a folder of splits, or a Hub
    OWNER/NAME[:SUBSET]. In Python, also rows."""
    eval_data: Annotated[Any, _Path] = None
    """Held-out problems, given like data. Default: the validation or test split of data."""
    train_split: str = "train"
    """The split of a folder or Hub data set to train on."""
    eval_split: str | None = None
    """The split to evaluate on. Default: the first of validation, valid, val, dev and test."""
    columns: Annotated[dict[_Text, _Text], BeforeValidator(_pairs)] = {}
    """Which of your columns is which, such as prompt=Frage,answer=Antwort. Default: by their
    names."""
    data_encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    """Of text files with no byte-order mark. Windows and Excel often save cp1252."""


class PromptOptions(Section):
    """Prompts"""

    prompt_format: Literal["auto", "chat", "plain", "raw"] = "auto"
    """chat uses the chat template, plain writes User: and Assistant: turns, raw adds nothing.
    auto is chat if there is a template, else plain."""
    system_prompt: str | None = None
    """The system message for rows that have none."""
    prompt_template: str | None = None
    """Text that wraps the last user message, which stands in it as {prompt}."""
    chat_template: str | None = None
    """A Jinja chat template to use instead of the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as {enable_thinking: false}."""
    max_prompt_length: PositiveInt | None = None
    """Longer prompts are left out and counted, never cut. Default: what the model takes."""


class TagOptions(Section):
    """Tags"""

    reasoning_tag: _Tag = "think"
    """The name of the tag around reasoning, which is never graded as the answer."""
    answer_tag: _Tag = "answer"
    """The name of the tag around the final answer."""


class SamplingOptions(Section):
    """Sampling"""

    max_completion_length: PositiveInt = 512
    """The most tokens in a completion. A tight budget teaches a model to stop reasoning."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. 0 is greedy, which cannot train."""
    top_k: NonNegativeInt = 0
    """Sample among the K likeliest tokens. 0 is off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    stop: Annotated[list[_Text], BeforeValidator(_one_or_more)] = []
    """Strings that end a completion, and stay in it. Repeat the flag for several."""
    seed: NonNegativeInt = 0
    """Decides the adapter's start, the order of the data and every sample."""


class RewardOptions(Section):
    """Rewards"""

    rewards: Annotated[list[str | Callable[..., Any]], _Commas, Field(min_length=1)] = ["accuracy"]
    """Built-in names, path/to/file.py:function, and reward models as OWNER/NAME[:LABEL] or a
    folder. In Python, also functions."""
    reward_weights: Annotated[list[float] | None, _Commas] = None
    """A weight for each reward. Default: 1 for each."""


class ObjectiveOptions(Section):
    """Objective"""

    algorithm: (
        Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp"] | None
    ) = None
    """Gives other options the defaults of a published algorithm. Default: GRPO with a mean over
    the step's tokens."""
    advantage_baseline: Literal["mean", "leave_one_out"] = "mean"
    """Compare a reward with the mean of its group, or of the rest of its group."""
    advantage_scaling: Literal["group", "batch", "centered", "none"] = "group"
    """Divide centred rewards by the standard deviation of the group's rewards, of the step's, of
    the step's after centring, or by nothing."""
    loss_normalization: Literal["token", "sequence", "constant", "sum"] = "token"
    """Average over the step's tokens; over each completion and then the completions; over
    completions times max_completion_length; or over completions alone."""
    surrogate: Literal["clip", "cispo"] = "clip"
    """A token whose ratio is past its bound loses its gradient, or keeps it at a capped weight."""
    ratio_level: Literal["token", "sequence", "product"] = "token"
    """A token takes its own ratio, its completion's geometric mean, or its completion's product."""
    epsilon: _Fraction = 0.2
    """The ratio is clipped below at 1 - epsilon. It differs from 1 only on a reused batch."""
    epsilon_high: NonNegativeFloat | None = None
    """The ratio is clipped above at 1 + epsilon_high. Default: epsilon."""
    entropy_bonus: NonNegativeFloat = 0.0
    """The weight of the policy's entropy, which keeps it exploring."""
    mask_truncated: bool = False
    """Leave completions that were cut off out of the loss."""
    overlong_buffer: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Over this last share of max_completion_length, a penalty on the reward grows from 0 to 1."""
    dynamic_sampling: bool = False
    """Leave flat groups out of a step, and sample further prompts in their place."""
    dynamic_sampling_rounds: PositiveInt = 3
    """How many times a step may sample further prompts."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL to the reference. At 0 the reference is not run."""
    kl_penalty: Literal["loss", "reward"] = "loss"
    """Add the KL to each token's loss, or take it from each completion's reward."""
    reference_model: Annotated[Any, _Path] = None
    """Given like model, and with its vocabulary. Default: the policy as training found it."""
    max_kl: PositiveFloat | None = None
    """Stop a run whose KL stays above this for three steps. Setting it runs the reference even
    when beta is 0. Default: 10."""

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0 or self.max_kl is not None

    @property
    def kl_in_loss(self) -> bool:
        return self.uses_reference and self.kl_penalty == "loss"


class OptimizerOptions(Section):
    """Optimiser"""

    steps: PositiveInt = 100
    """Optimiser updates, each on prompts_per_step times group_size completions."""
    epochs: PositiveFloat | None = None
    """Passes over the data, in place of steps."""
    learning_rate: NonNegativeFloat = 5e-5
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to zero after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to its peak."""
    adam_beta1: _Fraction = 0.9
    """The decay of AdamW's mean."""
    adam_beta2: _Fraction = 0.999
    """The decay of AdamW's variance."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm. 0 is off."""


class RunOptions(Section):
    """Run"""

    output: Annotated[str | None, _Path] = None
    """The run folder. Default: a new one under runs/."""
    prompts_per_step: PositiveInt = 4
    """Groups in a step."""
    group_size: int = 8
    """Completions for each prompt, at least 2."""
    gradient_accumulation_steps: PositiveInt = 1
    """Multiplies prompts_per_step. Memory never calls for it: micro-batching is automatic."""
    updates_per_batch: PositiveInt = 1
    """Steps that learn from each batch of samples."""
    save_every: NonNegativeInt = 25
    """Steps between checkpoints. The last step always has one; 0 saves no other."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay."""
    resume: bool = False
    """Continue the run in output from its newest checkpoint, or start it if there is none."""
    trackers: Annotated[list[Literal["wandb", "tensorboard"]], _Commas] = []
    """Also log to wandb, tensorboard or both. Each needs the extra of its name."""
    wandb_project: _Text | None = None
    """The Weights & Biases project. Default: WANDB_PROJECT, or groupwise."""

    @property
    def groups_per_step(self) -> int:
        return self.prompts_per_step * self.gradient_accumulation_steps


class EvalOptions(Section):
    """Evaluation"""

    eval_size: PositiveInt | None = 128
    """Evaluate on a fixed subset of this many problems. null takes them all."""
    eval_every: NonNegativeInt = 50
    """Steps between evaluations. 0 evaluates only before and after."""
    eval_max_completion_length: PositiveInt | None = None
    """The most tokens in an evaluated answer. Default: max_completion_length, but at least 512,
    so that the untrained model has room to finish."""
    keep_best: bool = True
    """Keep the weights with the highest held-out score in the run's best/ folder."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row without a new best score. Default: never."""


SECTIONS: tuple[type[Section], ...] = (
    ModelOptions,
    DataOptions,
    RunOptions,
    RewardOptions,
    SamplingOptions,
    PromptOptions,
    TagOptions,
    OptimizerOptions,
    ObjectiveOptions,
    TuningOptions,
    EvalOptions,
    MemoryOptions,
)


class Config(
    MemoryOptions,
    EvalOptions,
    TuningOptions,
    ObjectiveOptions,
    OptimizerOptions,
    TagOptions,
    PromptOptions,
    SamplingOptions,
    RewardOptions,
    RunOptions,
    DataOptions,
    ModelOptions,
):
    """Every option of a run, as keywords. A mistake raises `UsageError`."""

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
        return Config(**overridden(current, options))

    def _differing(self, *names: str) -> list[str]:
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
        if self.resume and self.output is None:
            raise ValueError("resume needs output: the folder of the run to continue.")
        return self

    @model_validator(mode="after")
    def _options_take_effect(self) -> Self:
        adapter = ("lora_rank", "lora_alpha", "lora_targets", "lora_dropout", "adapter")
        needs = [
            ((*adapter, "quantization"), self.tuning != "full", "tuning to be lora or dora"),
            (("epsilon",), self.surrogate == "clip", "surrogate=clip; cispo has no lower bound"),
            (("dynamic_sampling_rounds",), self.dynamic_sampling, "dynamic_sampling"),
            (("patience",), self.eval_every > 0, "eval_every to be above 0"),
            (("wandb_project",), "wandb" in self.trackers, "trackers=wandb"),
        ]
        if self.reference_model is not None and not self.uses_reference:
            raise ValueError("reference_model would never run. Set beta above 0, or max_kl.")
        for names, met, need in needs:
            for name in () if met else self._differing(*names):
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
    return f"{name} cannot be {problem['input']!r}: {message[0].lower()}{message[1:]}."
