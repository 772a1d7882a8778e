"""TRL's GRPOTrainer, set up from a Groupwise recipe and timed by phase."""

import gc
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import PIL.Image
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import floor
from benchmarks.job import isolated
from benchmarks.trl_search import Attempt, Setting, search
from benchmarks.workloads import never_flat
from groupwise import Config
from groupwise.backends.pytorch.device import DeviceMemory, synchronize
from groupwise.config.recipe import read_recipe
from groupwise.data.order import draw
from groupwise.data.splits import training_problems
from groupwise.rewards.answers.equivalence import same_answer
from groupwise.rewards.answers.extraction import final_answer


class TimedTrainer(GRPOTrainer):
    """Records the seconds and completion tokens of each phase."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.totals: Counter[str] = Counter()

    def _timed(self, phase: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = call(*args, **kwargs)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.totals[phase] += time.perf_counter() - start
        return result

    def _generate(self, prompts: list[Any]) -> Any:
        result = self._timed("sample_seconds", super()._generate, prompts)
        self.totals["completion_tokens"] += sum(map(len, result[1]))
        return result

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        call = super()._get_per_token_logps_and_entropies
        if torch.is_grad_enabled():
            return call(*args, **kwargs)
        return self._timed("reference_seconds", call, *args, **kwargs)


def build(
    recipe: dict[str, Any],
    rows: list[dict[str, Any]],
    rewards: list[Callable[..., Any]],
    micro_batch: int,
    folder: str,
    dtype: str,
    for_trainer: dict[str, Any] | None = None,
    gradient_checkpointing: bool = False,
    **extra: Any,
) -> TimedTrainer:
    """A trainer with the recipe's algorithm settings, and TRL's slow defaults switched off."""
    completions = recipe["prompts_per_step"] * recipe["group_size"]
    torch.backends.cuda.enable_cudnn_sdp(False)  # As Groupwise does: it plans for every new shape.
    arguments = GRPOConfig(
        output_dir=folder,
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == "bfloat16",
        use_cpu=not (torch.cuda.is_available() or torch.mps.is_available()),
        gradient_checkpointing=gradient_checkpointing,
        disable_dropout=True,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=completions // micro_batch,
        num_generations=recipe["group_size"],
        max_completion_length=recipe["max_completion_length"],
        max_steps=recipe["steps"],
        learning_rate=recipe["learning_rate"],
        lr_scheduler_type=recipe.get("schedule", "constant"),
        beta=recipe["beta"],
        temperature=recipe["temperature"],
        seed=recipe["seed"],
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **extra,
    )
    targets, for_trainer = "all-linear", for_trainer or {}
    if side := recipe.get("max_image_size"):  # SmolVLM, whose encoder is frozen here too.
        targets = r".*text_model.*_proj"
        for_trainer["processing_class"] = AutoProcessor.from_pretrained(
            recipe["model"], size={"longest_edge": side}, padding_side="left"
        )
    lora = LoraConfig(
        r=recipe["lora_rank"], lora_alpha=recipe["lora_alpha"], target_modules=targets
    )
    return TimedTrainer(
        recipe["model"],
        rewards,
        arguments,
        Dataset.from_list(rows),
        peft_config=lora,
        **for_trainer,
    )


def try_settings(recipe: dict[str, Any], prompt_length: int, dtype: str) -> dict[str, Any]:
    """Search by timing TRL's two passes over one micro-batch of full-length completions."""
    rows, length = (
        recipe["prompts_per_step"] * recipe["group_size"],
        recipe["max_completion_length"],
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(recipe, [{"prompt": ""}] * rows, [never_flat], 1, folder, dtype)
    model, device = trainer.model.train(), trainer.accelerator.device
    memory = DeviceMemory(device)
    loaded, capacity = memory.held(), memory.held() + memory.free()
    plain_tokens = getattr(model.config, "image_token_id", None) or model.config.vocab_size
    bytes_per_row: dict[bool, float] = {}

    def passes(size: int) -> float:
        shape = size, prompt_length + length
        ids, images = torch.randint(plain_tokens, shape, device=device), {}
        if side := recipe.get("max_image_size"):
            ids[:, : trainer.processing_class.image_seq_len] = model.config.image_token_id
            pixels = torch.rand(size, 1, 3, side, side, device=device)
            images = {"pixel_values": pixels, "num_images": [1] * size}
        score = partial(trainer._get_per_token_logps_and_entropies, **images)
        inputs = model, ids, torch.ones_like(ids), length
        start = time.perf_counter()
        with trainer.accelerator.autocast():
            with torch.no_grad():
                score(*inputs)
            logprobs, *_ = score(*inputs, compute_entropy=True)
        logprobs.sum().backward()
        synchronize(device)
        return time.perf_counter() - start

    def attempt(setting: Setting) -> Attempt | None:
        size, checkpointing = setting
        # Main memory gives no error when it runs out: the system kills the process.
        if memory.is_host and loaded + size * bytes_per_row.get(checkpointing, 0) > capacity:
            return None
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        gc.collect()
        memory.release()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        try:  # The first run warms up. A GPU's are short, and so noisier.
            seconds = min(passes(size) for _ in range(2 if memory.is_host else 4))
        except RuntimeError as error:
            if memory.ran_out(error):
                return None
            raise
        bytes_per_row[checkpointing] = (memory.peak() - loaded) / size
        return Attempt(*setting, seconds / size, memory.peak() / capacity)

    return {"attempts": search(rows, attempt)}


def time_steps(
    recipe: dict[str, Any],
    prompts: list[Any],
    micro_batch: int,
    dtype: str,
    warm: int,
    **options: Any,
) -> dict[str, float]:
    """Train on `prompts` in order, and return totals over all steps but the first `warm`.

    `options` are `GRPOConfig`'s.
    """
    ends = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            if len(ends) == warm:
                trainer.totals.clear()
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        trainer = build(
            recipe,
            list(map(_row, prompts)),
            [never_flat],
            micro_batch,
            folder,
            dtype,
            **options,
        )
        trainer.add_callback(Clock())
        trainer.train()
        return {**trainer.totals, "step_seconds": ends[-1] - ends[warm]}


def _row(prompt: Any) -> dict[str, Any]:
    """A prompt is its messages, or a row that also has the path of an image."""
    if isinstance(prompt, dict):
        return prompt | {"image": PIL.Image.open(prompt["image"])}
    return {"prompt": prompt}


def learn(seed: int, every: int, micro_batch: int, goal: float) -> dict[str, Any]:
    """The quickstart under TRL, stopping at the first evaluation that reaches `goal`."""
    config = Config(**read_recipe("quickstart"), seed=seed)
    problems, _ = training_problems(config)
    template = config.prompt_template or "{prompt}"
    rows = [
        {
            "prompt": [{"role": "user", "content": template.replace("{prompt}", str(each.prompt))}],
            "answer": each.answer,
        }
        for step in range(config.steps)
        for each in draw(problems, step * config.prompts_per_step, config.prompts_per_step, seed)
    ]
    curve = []

    def accuracy(completions: Any, completion_ids: Any, answer: Any, **_: Any) -> list[float]:
        end = trainer.processing_class.eos_token_id
        given = [
            final_answer(messages[0]["content"], config, truncated=ids[-1] != end)
            for messages, ids in zip(completions, completion_ids, strict=True)
        ]
        return [float(bool(a) and same_answer(a, b)) for a, b in zip(given, answer, strict=True)]

    class Evaluate(TrainerCallback):
        seconds = began = 0.0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
            self.seconds += time.perf_counter() - self.began
            if state.global_step % every == 0 or state.global_step == config.steps:
                model.save_pretrained(folder, save_embedding_layers=False)
                reached = isolated("benchmarks.learning:accuracy_of", adapter=folder)["accuracy"]
                curve.append((state.global_step, self.seconds, reached))
                control.should_training_stop |= reached >= goal

    with tempfile.TemporaryDirectory() as folder:
        recipe = dict(config) | {"lora_alpha": config.lora_alpha or 2 * config.lora_rank}
        trainer = build(
            recipe, rows, [accuracy], micro_batch, folder, floor.trl_dtypes(floor.products())[0]
        )
        trainer.add_callback(Evaluate())
        trainer.train()
    return {"curve": curve}
