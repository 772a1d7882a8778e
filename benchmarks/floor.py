"""The time that a step's linear layers alone would take, at this machine's best speed."""

import statistics
import time
from collections.abc import Sequence

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from groupwise.backends.packing import shared_length
from groupwise.backends.pytorch.device import choose_device, choose_dtype, synchronize
from groupwise.config import ModelOptions


def flops() -> float:
    """Operations a second in a large matrix product, on the device that Groupwise would use."""
    device = choose_device(ModelOptions())
    size = 1536 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=choose_dtype(ModelOptions(), device))
    times = []
    for _ in range(20):
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / statistics.median(times)


def seconds(
    model: str, prompts: Sequence[Sequence[int]], steps: int, completion_tokens: float, speed: float
) -> dict[str, float]:
    """Totals for each phase: one pass to sample, one for the reference, and two to update.

    A pass costs two operations per weight and token. Prompts skip the head, and their shared
    opening counts once a step. Attention, LoRA and everything elementwise count as free.
    """
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    head = network.get_output_embeddings().weight.numel()
    linears = [m for m in network.base_model.modules() if isinstance(m, torch.nn.Linear)]
    blocks = sum(layer.weight.numel() for layer in linears)
    opening = shared_length([tuple(ids) for ids in prompts])
    prompt_tokens = sum(len(ids) - opening for ids in prompts) + steps * opening
    one_pass = 2 * (prompt_tokens * blocks + completion_tokens * (blocks + head)) / speed
    return {
        "sample_seconds": one_pass,
        "reference_seconds": one_pass,
        "step_seconds": 4 * one_pass,
        "completion_tokens": completion_tokens,
    }
