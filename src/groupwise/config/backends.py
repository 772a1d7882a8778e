"""What each back end can do. Other code asks this table, rather than test a back end's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    options: tuple[str, ...]
    """The options that it takes, out of those that only some back ends take."""
    is_spmd: bool = False
    """Whether the framework itself lays the work over all hosts' devices, with no ranks of ours."""
    spans_processes: bool = True
    """Whether several processes, such as torchrun starts, can train one policy."""
    loads_with_pytorch: bool = True
    """Whether PyTorch loads and quantises its weights, and so can reproduce them for an export."""


CAPABILITIES = {
    "pytorch": Capabilities(
        (
            "device",
            "fast_path",
            "cpu_kernels",
            "gpu_kernels",
            "quantization",
            "lora_experts",
            "sharding",
            "response_format",
        )
    ),
    "mlx": Capabilities(("quantization",), spans_processes=False, loads_with_pytorch=False),
    "jax": Capabilities(("lora_experts", "sharding"), is_spmd=True),
}


def capabilities(backend: str) -> Capabilities:
    """Return a back end's entry. `auto` is not settled yet, and may come to mean PyTorch."""
    return CAPABILITIES["pytorch" if backend == "auto" else backend]


def unsupported_options(backend: str) -> dict[str, list[str]]:
    """Return each option that `backend` does not take, with the back ends that do."""
    takers: dict[str, list[str]] = {}
    for name, entry in CAPABILITIES.items():
        for option in entry.options:
            if option not in capabilities(backend).options:
                takers.setdefault(option, []).append(name)
    return takers
