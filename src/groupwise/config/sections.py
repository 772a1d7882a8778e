"""The options, in the sections that modules take as their arguments' types."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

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
)

from groupwise.config.backends import capabilities
from groupwise.config.response_format import schema_or_replies
from groupwise.config.traits import Trait
from groupwise.config.values import (
    MOST_SAMPLES,
    Commas,
    Count,
    Fraction,
    Length,
    PathText,
    Seconds,
    Tag,
    Text,
    Url,
    UrlOrCommand,
    byte_count,
    function_or_command,
    key_variables,
    known_encoding,
    list_as_json,
    model_or_url,
    named_sets,
    one_or_more,
    pairs,
    server_url,
    server_urls,
)
from groupwise.errors import UsageError

PATH, PRIVATE, RESUMABLE, MACHINE = Trait.PATH, Trait.PRIVATE, Trait.RESUMABLE, Trait.MACHINE
EXPORTED, LOCAL, SERVER, TASK = Trait.EXPORTED, Trait.LOCAL, Trait.SERVER, Trait.TASK
PUBLIC, TUNABLE, CHOSEN = Trait.PUBLIC, Trait.TUNABLE, Trait.CHOSEN


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
    _traits: ClassVar[tuple[Trait, ...]] = ()
    """The traits that all of the section's options have."""

    def leaves(self, *names: str) -> bool:
        """Return whether the user has set none of these options."""
        return self.model_fields_set.isdisjoint(names)


class ModelOptions(Section):
    """Model"""

    model: Annotated[Any, PathText, PATH, PUBLIC] = None
    """A Hub name, a folder, or a run to go on from, with its prompts, rewards and held-out
    problems. In Python, also a loaded transformers or PEFT model."""
    tokenizer: Annotated[Any, PathText, PATH, PUBLIC, LOCAL] = None
    """A Hub name, a folder or a loaded tokenizer. Default: the model's."""
    adapter: Annotated[str | None, PathText, PATH, PUBLIC, LOCAL] = None
    """A LoRA adapter to start from, in PEFT's format or mlx-lm's. The KL reference includes it."""
    backend: Annotated[Literal["auto", "pytorch", "mlx", "jax"], RESUMABLE, EXPORTED, LOCAL] = (
        "auto"
    )
    """The framework that runs the model. auto is MLX on Apple silicon if the mlx extra is
    installed, and otherwise PyTorch. jax is for TPUs, and needs the jax extra."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], RESUMABLE, MACHINE, LOCAL] = "auto"
    """Where PyTorch runs. auto takes CUDA, then MPS, then the CPU, or where a loaded model is."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], MACHINE, LOCAL] = "auto"
    """What the model's matrix products are computed in. Updates always add up in float32. auto is
    bfloat16 on a GPU that has it. On a CPU, for an adapter over bfloat16 weights, it is bfloat16 or
    else int16, if the CPU is faster in that than in float32."""
    quantization: Annotated[Literal["none", "4bit", "8bit"], EXPORTED, LOCAL] = "none"
    """Hold the frozen blocks in bitsandbytes' NF4 or int8, as QLoRA does, which needs the qlora
    extra. With backend=mlx, in MLX's own form."""
    fast_path: Annotated[bool, RESUMABLE, LOCAL] = True
    """Compute each prompt once per group. When off, the model's own forward pass runs."""
    cpu_kernels: Annotated[bool, RESUMABLE, LOCAL] = True
    """Compile the fast path's C kernels at start-up, on a CPU. When off, it uses
    PyTorch's operators alone."""
    gpu_kernels: Annotated[bool, RESUMABLE, LOCAL] = True
    """Compile and check the fast path's Triton kernels at start-up, on an NVIDIA GPU. When off, it
    uses PyTorch's operators alone."""

    @property
    def is_spmd(self) -> bool:
        return capabilities(self.backend).is_spmd


class MemoryOptions(Section):
    """Memory"""

    _traits: ClassVar[tuple[Trait, ...]] = (RESUMABLE,)

    memory_limit: Annotated[int | None, BeforeValidator(byte_count), MACHINE, LOCAL] = None
    """The most that the process may hold on its device, such as 8GB. Default: what is free."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one learning pass. It never changes the result. Default: planned."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass. Default: only when memory requires it."""


class ScaleOptions(Section):
    """Scaling out"""

    _traits: ClassVar[tuple[Trait, ...]] = (RESUMABLE, MACHINE)

    sharding: Literal["none", "fsdp"] = "none"
    """Among several ranks or JAX devices, each holds the whole model, or only its share of it."""
    sampler_urls: Annotated[list[Url], BeforeValidator(server_urls), PRIVATE] = []
    """vLLM servers that sample in place of the trainer, such as http://localhost:8000."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """A token from a server is weighted by the learner's probability over the server's, up to
    this."""
    overlap_sampling: bool = False
    """Have the servers sample the next batch while this one is learned from. A batch is then at
    most updates_per_batch steps old when its turn comes."""
    trainer_devices_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """Start a rank on each of this first share of the host's GPUs. With no GPU, share its cores.
    With backend=jax, this share of the devices learns."""
    sampler_devices_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """Start vLLM on this last share of them. With both shares at 1, the ranks sample instead.
    With backend=jax, this share of the devices samples, without vLLM."""
    vllm_command: Annotated[UrlOrCommand, PRIVATE] = "vllm serve"
    """What starts that server, before its flags. It may be in another environment."""

    @property
    def devices_fractions(self) -> tuple[float, float] | None:
        trainer, sampler = self.trainer_devices_fraction, self.sampler_devices_fraction
        if (trainer is None) != (sampler is None):
            raise UsageError(
                "trainer_devices_fraction and sampler_devices_fraction go together. Give both: 0.5 "
                "halves the devices, and 1 shares them."
            )
        return (trainer, sampler) if trainer and sampler else None

    @property
    def splits_devices(self) -> bool:
        return self.sampler_devices_fraction not in (None, 1)

    @property
    def uses_servers(self) -> bool:
        return bool(self.sampler_urls) or self.splits_devices


class TuningOptions(Section):
    """Tuning"""

    tuning: Literal["lora", "dora", "full"] = "lora"
    """What trains: a LoRA adapter, one with DoRA's magnitudes, or the model's own weights."""
    lora_rank: Annotated[PositiveInt, Field(le=16_384)] = 16
    """The rank of each update. An adapter that training starts from keeps its own."""
    lora_alpha: PositiveFloat | None = None
    """Updates are scaled by alpha / rank. Default: twice the rank."""
    lora_layers: PositiveInt | None = None
    """Tune only the last N blocks, with any kind of tuning. Default: all."""
    lora_targets: Annotated[list[Text] | None, Commas, PUBLIC] = None
    """Layers to tune in each block, such as q_proj,v_proj. Default: all linear layers."""
    lora_experts: bool = False
    """In a mixture of experts, also give each expert an update of that rank."""
    lora_dropout: Fraction = 0.0
    """The share of each adapter's inputs that a step's gradient is taken without. Samples, the
    ratio and the KL come from the whole adapter."""


class DataOptions(Section):
    """Data"""

    data: Annotated[Any, PathText, PATH, PUBLIC] = None
    """A file (JSONL, JSON, CSV, TSV, xlsx, Parquet, Arrow or text), a folder of splits, or a Hub
    OWNER/NAME[:SUBSET]. A file may be compressed. An `eval` folder gives the problems that it got
    wrong, among some that it solved. In Python, also rows."""
    eval_data: Annotated[Any, PathText, PATH, PUBLIC] = None
    """Held-out problems, given like data. Default: the validation or test split of data."""
    holdout: Fraction | None = None
    """With no held-out data, this share of data's problems is held out. 0 holds out none. Default:
    a tenth, and at most 1,000."""
    train_split: str = "train"
    """The split of a folder or Hub data set to train on."""
    eval_split: str | None = None
    """The split to evaluate on. Default: the first of validation, valid, val, dev and test."""
    columns: Annotated[dict[Text, Text], BeforeValidator(pairs)] = {}
    """Which of your columns is which, such as prompt=Frage,answer=result.gold. Default: by
    their names."""
    data_encoding: Annotated[str, AfterValidator(known_encoding)] = "utf-8"
    """Of text files with no byte-order mark. Windows and Excel often save cp1252."""


class PromptOptions(Section):
    """Prompts"""

    _traits: ClassVar[tuple[Trait, ...]] = (EXPORTED,)

    prompt_format: Literal["auto", "chat", "plain", "raw"] = "auto"
    """chat uses the chat template, plain writes User: and Assistant: turns, raw adds nothing.
    auto is chat if there is a template, else plain."""
    system_prompt: str | None = None
    """The system message for rows that have none."""
    prompt_template: str | None = None
    """Text that wraps the last user message, which stands in it as {prompt}. Any other column
    of the row can stand in it too, such as {context}."""
    chat_template: Annotated[str | None, LOCAL] = None
    """A Jinja chat template to use instead of the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as {enable_thinking: false}."""
    max_prompt_length: Annotated[PositiveInt | None, LOCAL] = None
    """Longer prompts are left out and counted, never cut. Default: what the model takes."""
    max_image_size: Annotated[PositiveInt | None, Field(le=16_384), LOCAL] = None
    """The model sees an image at no more pixels than a square of this side has. Smaller is faster.
    Default: what the model's own processor does, which for SmolVLM is to enlarge it to 2048."""


class TagOptions(Section):
    """Tags"""

    _traits: ClassVar[tuple[Trait, ...]] = (EXPORTED,)

    reasoning_tag: Tag = "think"
    """The name of the tag around reasoning, which is never graded as the answer."""
    answer_tag: Tag = "answer"
    """The name of the tag around the final answer."""


class SamplingOptions(Section):
    """Sampling"""

    max_completion_length: Annotated[Length, EXPORTED, TUNABLE, CHOSEN] = 512
    """The most tokens in a completion. A tight budget teaches a model to stop reasoning."""
    temperature: Annotated[NonNegativeFloat, EXPORTED, TUNABLE] = 1.0
    """The sampling temperature. 0 is greedy, which cannot train."""
    top_k: Annotated[NonNegativeInt, Field(lt=2**31), EXPORTED, TUNABLE] = 0
    """Sample among the K likeliest tokens. 0 is off."""
    top_p: Annotated[float, Field(gt=0, le=1), EXPORTED, TUNABLE] = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    stop: Annotated[list[Text], BeforeValidator(one_or_more), EXPORTED] = []
    """Strings that end a completion, and stay in it. Repeat the flag for several."""
    response_format: Annotated[
        dict[str, Any] | list[str] | None, BeforeValidator(schema_or_replies), EXPORTED
    ] = None
    """What every reply obeys: a JSON Schema, a list of allowed replies such as spam,ham, or a file
    with either. In Python, also a Pydantic model."""
    seed: Annotated[NonNegativeInt, Field(lt=2**64)] = 0
    """Decides the adapter's start, the order of the data and every sample."""


class EpisodeOptions(Section):
    """Agents, tools and environments"""

    _traits: ClassVar[tuple[Trait, ...]] = (LOCAL,)

    agent: Annotated[Any, BeforeValidator(function_or_command), PRIVATE] = None
    """Your own program, whose calls to an OpenAI or Anthropic API are the episode:
    path/to/file.py:function, or a command. In Python, also a function. Needs the serve extra."""
    agent_processes: Annotated[int, Field(gt=0, le=1024), RESUMABLE] = 32
    """The most copies of the agent that run at once, each in a process of its own."""
    tools: Annotated[list[str | Callable[..., Any]], Commas] = []
    """What the model may call: calculator, python, and path/to/file.py:function. In Python, also
    functions."""
    environment: Any = None
    """path/to/file.py:Class, whose public methods are tools. Each episode has an instance. In
    Python, also a class or a mapping of them, and it may be called environment_factory."""
    mcp_server: Annotated[UrlOrCommand | None, PRIVATE, RESUMABLE] = None
    """The URL of an MCP server, or the command that starts one. Needs the mcp extra."""
    max_turns: Count = 8
    """The most turns that the model has in an episode. max_completion_length covers them all."""
    tool_timeout: Annotated[Seconds | None, RESUMABLE] = 60.0
    """Seconds that a tool may take, or an agent between two calls to the model. With null there is
    no limit, and plain tools and environments run on the main thread, as in TRL."""
    max_tool_output: Length = 4000
    """Characters of a result. A longer one loses its middle."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.mcp_server) or self.hands_over_rows

    @property
    def hands_over_rows(self) -> bool:
        """Whether the user's code gets each row's columns, and decides what the model reads."""
        return self.environment is not None or self.agent is not None


class RewardOptions(Section):
    """Rewards"""

    rewards: Annotated[list[str | Callable[..., Any]], Commas, Field(min_length=1), PUBLIC] = [
        "accuracy"
    ]
    """Built-in rewards and tasks, path/to/file.py:name, and reward models as OWNER/NAME[:LABEL] or
    a folder. In Python, also functions."""
    reward_weights: Annotated[list[float] | None, Commas, PUBLIC, TUNABLE] = None
    """A weight for each reward. Default: 1 for each."""
    answer_tolerance: Annotated[float, Field(ge=0, lt=1)] = 1e-6
    """How far a decimal answer may be from the gold one, as a share of it."""
    reward_timeout: Annotated[Seconds | None, RESUMABLE] = None
    """Seconds that one of your functions may take for a batch, which it then runs in a thread.
    Default: no limit."""


class TaskOptions(Section):
    """Tasks"""

    _traits: ClassVar[tuple[Trait, ...]] = (TASK,)

    component_weights: Annotated[
        dict[Text, NonNegativeFloat], BeforeValidator(pairs), PUBLIC, TUNABLE
    ] = {}
    """Weights for the tasks' components, such as correct=2,solution.clarity=0.5."""
    sandbox: Annotated[
        Literal["auto", "bubblewrap", "landlock", "seatbelt", "none"], RESUMABLE, MACHINE
    ] = "auto"
    """What isolates the programs that a model writes. none runs them with your own rights."""
    program_seconds: Seconds = 5.0
    """The processor time that such a program may take."""
    program_memory: Annotated[int, BeforeValidator(byte_count)] = 10**9
    """The memory that such a program may take, such as 2GB."""
    embedding_model: Annotated[Text, PathText, PATH] = "sentence-transformers/all-MiniLM-L6-v2"
    """Embeds completions for the diversity component. Needs the diversity extra."""


class AssistantOptions(Section):
    """Judge and auxiliary model"""

    judge_model: Annotated[Text | None, PathText, PATH, PUBLIC, TASK] = None
    """For judge, judge_rank and the tasks. A Hub name, a folder, or a name at judge_url."""
    judge_url: Annotated[Url | None, PRIVATE, RESUMABLE, TASK] = None
    """An OpenAI-compatible server for the judge, such as http://localhost:8000/v1."""
    judge_max_length: Annotated[Length, RESUMABLE, TASK] = 4096
    """The most tokens in a judge's reply, with its reasoning. One that is cut off gives no mark."""
    rubric: Annotated[Text | None, PathText, BeforeValidator(list_as_json), PATH, TASK] = None
    """What a good reply is like: a text, a list of criteria, or a file with either. A row's rubric
    column goes before it."""
    auxiliary_model: Annotated[Text | None, PathText, PATH, PUBLIC, TASK] = None
    """Writes programs from the architect task's plans. Given like judge_model."""
    auxiliary_url: Annotated[Url | None, PRIVATE, RESUMABLE, TASK] = None
    """An OpenAI-compatible server for the auxiliary model."""
    auxiliary_max_length: Annotated[Length, TASK] = 1024
    """The most tokens in the auxiliary model's reply."""
    api_key_env: Annotated[
        str | dict[str, str], BeforeValidator(key_variables), PRIVATE, RESUMABLE, MACHINE, SERVER
    ] = "GROUPWISE_API_KEY"
    """The environment variable that holds the server's key, if it needs one. With several servers,
    a variable for each host, such as api.openai.com=OPENAI_API_KEY,gpu1:8000=VLLM_KEY."""
    server_concurrency: Annotated[Count, RESUMABLE, SERVER] = 8
    """Requests that a server is sent at once. Each rank sends this many to a judge."""
    server_timeout: Annotated[Seconds, RESUMABLE, SERVER] = 300.0
    """Seconds to wait for a server's reply."""


class CurriculumOptions(Section):
    """Mix and curriculum"""

    task_mix: Annotated[dict[Text, PositiveFloat], BeforeValidator(pairs), PUBLIC] = {}
    """Each task's share of the prompts, such as solution=0.7,tutor=0.3. Default: as in the data."""
    curriculum: bool = False
    """Begin with the easiest problems, and add each further difficulty in a stage of its own."""
    curriculum_difficulties: Annotated[list[str | int], Commas, Field(min_length=2)] = [
        "easy",
        "medium",
        "hard",
    ]
    """The rows' difficulty or level labels, from the easiest."""
    curriculum_steps: Annotated[list[PositiveInt] | None, Commas, PUBLIC] = None
    """The step with which each stage ends. Default: equal parts of the run."""
    curriculum_pass_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """End a stage when its last five batches are this accurate, instead of at a step."""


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
    completions times max_completion_length; or over completions alone. With an agent the default
    is sequence, so that more calls earn no more weight."""
    surrogate: Literal["clip", "cispo"] = "clip"
    """A token whose ratio is past its bound loses its gradient, or keeps it at a capped weight."""
    ratio_level: Literal["token", "sequence", "product"] = "token"
    """A token takes its own ratio, its completion's geometric mean, or its completion's product."""
    epsilon: Annotated[Fraction, TUNABLE] = 0.2
    """The ratio is clipped below at 1 - epsilon. It differs from 1 only on a reused batch."""
    epsilon_high: Annotated[NonNegativeFloat | None, TUNABLE] = None
    """The ratio is clipped above at 1 + epsilon_high. Default: epsilon."""
    entropy_bonus: Annotated[NonNegativeFloat, TUNABLE] = 0.0
    """The weight of the policy's entropy, which keeps it exploring."""
    mask_truncated: Annotated[bool, TUNABLE] = False
    """Leave completions that were cut off out of the loss."""
    overlong_buffer: Annotated[float, Field(ge=0, le=1), TUNABLE] = 0.0
    """Over this last share of max_completion_length, a penalty on the reward grows from 0 to 1."""
    dynamic_sampling: Annotated[bool, TUNABLE] = False
    """Leave flat groups out of a step, and sample further prompts in their place."""
    dynamic_sampling_rounds: Annotated[Count, TUNABLE] = 3
    """How many times a step may sample further prompts."""
    beta: Annotated[NonNegativeFloat, TUNABLE] = 0.0
    """The weight of the KL to the reference. At 0 the reference is not run."""
    kl_penalty: Literal["loss", "reward"] = "loss"
    """Add the KL to each token's loss, or take it from each completion's reward."""
    reference_model: Annotated[Any, PathText, PATH, PUBLIC] = None
    """Given like model, and with its vocabulary. Default: the policy as RL found it."""
    max_kl: Annotated[PositiveFloat | None, RESUMABLE] = None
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

    _traits: ClassVar[tuple[Trait, ...]] = (TUNABLE,)

    steps: Annotated[NonNegativeInt, Field(le=10**9), RESUMABLE, CHOSEN] = 100
    """Optimiser updates, each on prompts_per_step times group_size completions. They follow any
    warm-up."""
    epochs: Annotated[PositiveFloat | None, Field(le=10**6), RESUMABLE] = None
    """Passes over the data, in place of steps."""
    learning_rate: Annotated[NonNegativeFloat, CHOSEN] = 5e-5
    """AdamW's peak learning rate."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], CHOSEN] = "constant"
    """How the rate falls to zero after warmup_steps."""
    warmup_steps: Annotated[NonNegativeInt | Fraction, Field(union_mode="left_to_right")] = 0
    """Steps over which the rate rises to its peak or, below 1, their share of all the steps."""
    adam_beta1: Fraction = 0.9
    """The decay of AdamW's mean."""
    adam_beta2: Fraction = 0.999
    """The decay of AdamW's variance."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm. 0 is off."""


class WarmUpOptions(Section):
    """Supervised warm-up"""

    sft_steps: Annotated[NonNegativeInt | None, Field(le=10**9), CHOSEN] = None
    """Steps of supervised fine-tuning (SFT) before RL, or 0 for none. With steps=0 they are the
    whole run."""
    sft_epochs: Annotated[PositiveFloat | None, Field(le=10**6)] = None
    """Passes over the demonstrations, in place of sft_steps. Default: 1 if sft_data is given."""
    sft_data: Annotated[Any, PathText, PATH, PUBLIC] = None
    """Demonstrations, given like data, or an `eval` folder for its right attempts. Default: the
    reference replies or the answers in data."""
    sft_learning_rate: Annotated[PositiveFloat | None, TUNABLE] = None
    """The warm-up's peak rate, from which it falls to zero. Default: 1e-3, or 2e-5 with
    tuning=full."""
    sft_batch_size: Count = 16
    """Demonstrations in a step."""
    sft_replay: Annotated[float, Field(ge=0, le=4)] = 0.5
    """For each demonstration, a step also learns this many of the untrained model's own replies to
    general prompts, so that it keeps what it knew. 0 is off."""

    @property
    def has_warm_up(self) -> bool:
        return bool(self.sft_steps or self.sft_epochs) or self.sft_data is not None


class TeacherOptions(Section):
    """Distillation"""

    teacher: Annotated[Any, BeforeValidator(model_or_url), PathText, PATH, PUBLIC] = None
    """A model with the same vocabulary, which gives each sampled token an advantage: a Hub name, a
    folder, a run, or a vLLM server's URL."""
    teacher_weight: Annotated[PositiveFloat, TUNABLE] = 1.0
    """The weight of that advantage beside the rewards'. With reward_weights=0 it teaches alone."""

    @property
    def teacher_url(self) -> str | None:
        is_url = isinstance(self.teacher, str) and self.teacher.startswith(("http://", "https://"))
        return server_url(self.teacher) if is_url else None


class RunOptions(Section):
    """Run"""

    output: Annotated[str | None, PathText, PATH, PRIVATE, RESUMABLE] = None
    """The run folder. Default: a new one under runs/."""
    prompts_per_step: Annotated[Count, TUNABLE, CHOSEN] = 8
    """Groups in a step. On real problems most are flat, so with fewer a step often has nothing."""
    group_size: Annotated[int, Field(le=MOST_SAMPLES), TUNABLE] = 8
    """Completions for each prompt, at least 2."""
    gradient_accumulation_steps: Annotated[Count, TUNABLE] = 1
    """Multiplies prompts_per_step. Memory never calls for it: micro-batching is automatic."""
    updates_per_batch: PositiveInt = 1
    """Steps that learn from each batch of samples."""
    save_every: Annotated[NonNegativeInt, RESUMABLE] = 25
    """Steps between checkpoints. The last step always has one; 0 saves no other, by time either."""
    save_minutes: Annotated[PositiveFloat, RESUMABLE] = 10.0
    """The most minutes between checkpoints, unless a step and its evaluation take longer."""
    stop_on_collapse: Annotated[bool, RESUMABLE] = True
    """Stop a run whose rewards collapse, and keep its last good weights."""
    keep_checkpoints: Annotated[PositiveInt, RESUMABLE] = 2
    """How many of the newest checkpoints stay."""
    mlx_adapter: bool = False
    """Also write the result in mlx-lm's format, so that output is an adapter_path for it."""
    resume: Annotated[bool, RESUMABLE] = False
    """Continue the run in output from its newest checkpoint, or start it if there is none."""
    trackers: Annotated[list[Literal["wandb", "tensorboard"]], Commas, RESUMABLE] = []
    """Also log to wandb, tensorboard or both. Each needs the extra of its name."""
    wandb_project: Annotated[Text | None, PRIVATE, RESUMABLE] = None
    """The Weights & Biases project. Default: WANDB_PROJECT, or groupwise."""

    @property
    def groups_per_step(self) -> int:
        return self.prompts_per_step * self.gradient_accumulation_steps


class EvalOptions(Section):
    """Evaluation"""

    metric: Annotated[Text | None, PUBLIC, RESUMABLE] = None
    """What the verdict, best/ and patience follow: accuracy, reward, or one reward's name. Default:
    accuracy if a reward or a task decides what is right, and otherwise reward."""
    eval_sets: Annotated[dict[Text, dict[str, Any]], BeforeValidator(named_sets), PRIVATE] = {}
    """Further held-out sets, such as maths=gsm8k.jsonl. In place of a file, a set may have options
    of its own, such as {data: gsm8k.jsonl, prompt_template: null, rewards: accuracy}."""
    eval_size: Annotated[PositiveInt | None, CHOSEN] = 1000
    """Before and after training, evaluate on a fixed subset of this many problems. null takes them
    all. Evaluations in between take at most 256 of them."""
    eval_every: Annotated[NonNegativeInt, RESUMABLE] = 50
    """Steps between evaluations. 0 evaluates only before and after."""
    eval_max_completion_length: Annotated[Length | None, EXPORTED, RESUMABLE] = None
    """The most tokens in an evaluated answer. Default: max_completion_length, but at least 512,
    so that the untrained model has room to finish."""
    eval_preset: Literal["greedy", "standard", "liberal"] = "greedy"
    """How evaluations sample: the temperature, top-k and top-p of `eval --preset`."""
    eval_samples: Annotated[PositiveInt, Field(le=MOST_SAMPLES)] = 1
    """Answers to each held-out problem. Accuracy is their mean."""
    keep_best: Annotated[bool, RESUMABLE] = True
    """Keep the weights with the highest held-out score in the run's best/ folder. They are chosen
    on some held-out problems, and measured on others."""
    patience: Annotated[PositiveInt | None, RESUMABLE] = None
    """Stop after this many evaluations in a row without a new best score. The problems that it
    watches are then left out of the verdict. Default: never."""


SECTIONS: tuple[type[Section], ...] = (
    ModelOptions,
    DataOptions,
    RunOptions,
    RewardOptions,
    TaskOptions,
    AssistantOptions,
    CurriculumOptions,
    EpisodeOptions,
    SamplingOptions,
    PromptOptions,
    TagOptions,
    OptimizerOptions,
    WarmUpOptions,
    TeacherOptions,
    ObjectiveOptions,
    TuningOptions,
    EvalOptions,
    MemoryOptions,
    ScaleOptions,
)


def options_with(trait: Trait) -> tuple[str, ...]:
    """Return the names of the options that have this trait."""
    return tuple(
        name
        for section in SECTIONS
        for name, field in section.model_fields.items()
        if trait in (*section._traits, *field.metadata)
    )
