"""The time that a step's linear layers alone would take, at this machine's best speed."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from groupwise.backends.common.packing import shared_length
from groupwise.backends.pytorch.device import choose_device, choose_dtype, synchronize
from groupwise.backends.pytorch.kernels.cpu import cpu_kernels, detect_cpu
from groupwise.backends.pytorch.kernels.cpu.matmul import OneDnnMatmul
from groupwise.backends.pytorch.kernels.operators import torch_matmul
from groupwise.config import ModelOptions


def products() -> dict[str, float]:
    """Operations a second in a large matrix product, by each way that this device has."""
    device = choose_device(ModelOptions())
    if device.type != "cpu":
        dtype = choose_dtype(ModelOptions(), device)
        square = torch.randn(8192, 8192, device=device, dtype=dtype)
        return {pytorch_in(str(dtype).removeprefix("torch.")): _speed(torch.mm, square, square)}

    x, weight = torch.randn(512, 576), torch.randn(1536, 576)
    narrow, cpu = weight.bfloat16(), detect_cpu(compile_kernels=True)
    speeds = {
        pytorch_in("float32"): _speed(torch.mm, x, weight.T),
        pytorch_in("bfloat16"): _speed(torch.mm, x.bfloat16(), narrow.T),
    }
    if torch.backends.mkldnn.is_available():
        speeds["oneDNN in float32"] = _speed(OneDnnMatmul(torch.float32, torch_matmul), x, weight.T)
    for name in ("float32", "bfloat16", "int16") if cpu.compiled else ():
        matmul = cpu_kernels(cpu, torch.float32, getattr(torch, name)).matmul
        speeds[f"Groupwise in {name}"] = _speed(matmul, x, narrow.T)
    return speeds


def trl_dtypes(speeds: dict[str, float]) -> list[str]:
    """The types worth timing TRL in, best first. One at under half the speed cannot win."""
    own = {name: speeds.get(pytorch_in(name), 0.0) for name in ("float32", "bfloat16")}
    return sorted((n for n in own if own[n] >= max(own.values()) / 2), key=lambda n: -own[n])


def pytorch_in(dtype: str) -> str:
    return f"PyTorch in {dtype}"


def _speed(matmul: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> float:
    times = []
    for _ in range(40):
        start = time.perf_counter()
        matmul(a, b)
        synchronize(a.device)
        times.append(time.perf_counter() - start)
    return 2 * len(a) * b.numel() / statistics.median(times)


def device_name() -> str:
    device = choose_device(ModelOptions())
    if device.type != "cpu":
        return torch.cuda.get_device_name() if device.type == "cuda" else device.type
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    if (facts := Path("/proc/cpuinfo")).exists():  # A cloud's name for a CPU hides its generation.
        for family, model in re.findall(r"family\s*: (\d+)\nmodel\s*: (\d+)", facts.read_text())[
            :1
        ]:
            name += f" (family {family}, model {model})"
    return f"{name}, {torch.get_num_threads()} threads"


def seconds(
    model: str, prompts: Sequence[Sequence[int]], steps: int, completion_tokens: float, speed: float
) -> dict[str, float]:
    """Totals for each phase: one pass to sample, one for the reference, and two to update.

    A pass costs two operations per weight and token. Prompts skip the head, and their shared
    prefix counts once a step. Attention, LoRA and everything elementwise count as free.
    """
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    head = network.get_output_embeddings().weight.numel()
    linears = [m for m in network.base_model.modules() if isinstance(m, torch.nn.Linear)]
    blocks = sum(layer.weight.numel() for layer in linears)
    prefix = shared_length([tuple(ids) for ids in prompts])
    prompt_tokens = sum(len(ids) - prefix for ids in prompts) + steps * prefix
    one_pass = 2 * (prompt_tokens * blocks + completion_tokens * (blocks + head)) / speed
    return {
        "sample_seconds": one_pass,
        "reference_seconds": one_pass,
        "step_seconds": 4 * one_pass,
        "completion_tokens": completion_tokens,
    }
