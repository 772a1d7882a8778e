"""The table's entries for a CPU, by the number type and the instruction set.

The choice goes by rule and never by a timing, so a machine gives the same result at every start.
"""

import platform
from dataclasses import dataclass, replace
from functools import partial

import torch

from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.cpu import library
from groupwise.backends.pytorch.kernels.cpu.convolution import convolve
from groupwise.backends.pytorch.kernels.cpu.decode import SpanAttention
from groupwise.backends.pytorch.kernels.cpu.delta import delta_step, delta_tree
from groupwise.backends.pytorch.kernels.cpu.elementwise import (
    RmsNorm,
    Rotate,
    SwiGlu,
    softmax_slice,
)
from groupwise.backends.pytorch.kernels.cpu.library import Format
from groupwise.backends.pytorch.kernels.cpu.linear import DecodeLinear
from groupwise.backends.pytorch.kernels.cpu.matmul import (
    CompiledMatmul,
    OneDnnMatmul,
)
from groupwise.backends.pytorch.kernels.cpu.tree import tree_attention
from groupwise.backends.pytorch.kernels.operations import Matmul
from groupwise.backends.pytorch.kernels.operators import torch_matmul


@dataclass(frozen=True)
class Cpu:
    """What this process can use of its CPU."""

    vectors: str
    """The instruction set, such as AVX2."""
    compiled: bool = False
    """Whether the C kernels are wanted, and have been built."""
    amx: bool = False
    """Whether oneDNN can multiply bfloat16 on Intel's tiles."""
    bfloat16_pairs: bool = False
    """Whether the C kernels have an instruction for bfloat16 that outruns float32."""
    int16: bool = False
    """Whether the C kernels multiply 16-bit integers faster than float32."""
    slow_mkl: bool = False
    """MKL, which has PyTorch's float32 products, leaves AVX-512 unused on AMD's CPUs."""

    @property
    def fastest_products(self) -> str:
        """The type in which it multiplies by bfloat16 weights fastest."""
        if self.amx or self.bfloat16_pairs:
            return "bfloat16"
        return "int16" if self.int16 else "float32"


def detect_cpu(*, compile_kernels: bool) -> Cpu:
    features, level = torch.cpu.get_capabilities(), torch.backends.cpu.get_cpu_capability()
    compiled = compile_kernels and library.available()
    has_onednn = level == "AVX512" and torch.backends.mkldnn.is_available()
    has_tiles = bool(features.get("amx_bf16"))
    # Apple's cores, and Intel's that have tiles, run the pair instruction no faster than float32.
    pairs_pay = not has_tiles and "Apple" not in features.get("cpu_name", "")
    return Cpu(
        vectors={"AVX512": "AVX-512", "AVX2": "AVX2"}.get(level, platform.machine()),
        compiled=compiled,
        amx=has_tiles and has_onednn and _may_use_tiles(),
        bfloat16_pairs=compiled and pairs_pay and bool(library.constant("has_pair_instruction")),
        int16=compiled and bool(library.constant("has_fast_int16")),
        slow_mkl=has_onednn and bool(features.get("sse4a")),  # Only AMD's have SSE4a.
    )


def _may_use_tiles() -> bool:
    """ONEDNN_MAX_CPU_ISA or the operating system may forbid them."""
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and torch.cpu._init_amx()


def cpu_kernels(cpu: Cpu, activations: torch.dtype, products: torch.dtype) -> Kernels:
    """Return this CPU's kernels, given the types of activations and of matrix products."""
    if not {activations, products} <= {torch.float32, torch.bfloat16, torch.int16}:
        return Kernels()
    if not cpu.compiled:
        if products == torch.float32 and cpu.slow_mkl:
            return Kernels("oneDNN", OneDnnMatmul(torch.float32, torch_matmul))
        return Kernels()

    how = Format.INT16 if products == torch.int16 else Format.WIDENED
    instructions = cpu.vectors
    if products == torch.bfloat16:
        how = Format.PAIRED if cpu.bfloat16_pairs else Format.ROUNDED
        instructions += " BF16" if cpu.bfloat16_pairs else ""
    compiled = CompiledMatmul(how)
    matmul: Matmul = compiled
    if products == torch.bfloat16 and cpu.amx:
        matmul = OneDnnMatmul(torch.bfloat16, matmul)
        instructions = f"{instructions}, oneDNN for AMX"
    kernels = Kernels(
        f"C kernels for {instructions}", matmul, decode_linear=partial(DecodeLinear, how)
    )
    if activations != torch.float32:
        return kernels
    return replace(
        kernels,
        adapted_matmul=compiled.adapted if matmul is compiled else None,
        paged_attention=SpanAttention,
        tree_attention=tree_attention,
        delta_step=delta_step,
        delta_tree=delta_tree,
        convolve=convolve,
        softmax_slice=softmax_slice,
        swiglu=SwiGlu.run,
        rms_norm=RmsNorm.run,
        rotate=lambda x, cos, sin: Rotate.run(x, cos, sin, 1.0),
    )
