"""Each format: what it refuses, how it is written, and how it is loaded again.

Every framework is imported where it is used, since each is slow to import or is an extra.
"""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from groupwise.backends.common import adapters
from groupwise.backends.common.model_config import has_long_rope
from groupwise.backends.common.names import IN_MLX, IN_TRANSFORMERS
from groupwise.config import ModelOptions, ModelSpec
from groupwise.config.backends import capabilities
from groupwise.errors import UsageError, require
from groupwise.export.comparison import logprobs
from groupwise.export.destination import Destination
from groupwise.export.gguf.modelfile import modelfile
from groupwise.export.model_folder import (
    furnish_adapter,
    furnish_model,
    generation_settings,
    read_architecture,
    read_json,
    transformers_class,
    write_json,
)
from groupwise.export.prompting import Prompting
from groupwise.export.source import Source
from groupwise.export.usage import QUESTION, Usage
from groupwise.rollout.tokenizer import load_tokenizer
from groupwise.types import Logprobs, TokenGroup

EXACT = 1e-3
"""The bound on the mean difference in log-probability, which every export meets in float32."""
ROUNDED = {16: 0.25, 8: 0.5, 4: 2.0}
"""The same once it has been rounded to so many bits. Past these, a model is ruined."""


class Format(ABC):
    """Making one refuses what it can before any weights are loaded."""

    numbers: ClassVar[dict[int | None, str]]
    """What the weights are stored as, for each --bits that the format takes."""
    unrounded: str | None = None
    """What the last `write` had to leave wider than --bits asked, if anything."""
    carries_images: ClassVar[bool] = False
    """Whether the programs that run the format can give the model an image."""

    def __init__(
        self, source: Source, bits: int | None, destination: Destination, scratch: Path
    ) -> None:
        self.had_images = bool(source.image_place)
        if self.had_images and not self.carries_images:
            raise UsageError(
                "The run had images, but this format holds only the text model, which would "
                "answer without seeing them. Use --format merged or adapter."
            )
        self.architecture = read_architecture(source.spec.model)
        self.prompting = prompting = Prompting(source.spec, carries_images=self.carries_images)
        self.spec, self.bits = prompting.spec, bits
        self.destination, self.scratch = destination, scratch
        self.generation = generation_settings(source, prompting)
        question = source.column_template or QUESTION
        self.usage = Usage(self.generation, prompting.stop_strings, question, source.image_place)
        self.refuse()

    @abstractmethod
    def refuse(self) -> None: ...

    @abstractmethod
    def write(self, folder: Path, bits: int | None) -> None: ...

    @abstractmethod
    def reload(self, folder: Path, groups: Sequence[TokenGroup]) -> Logprobs:
        """The log-probabilities that the files give."""

    @abstractmethod
    def example(self) -> tuple[str, str]:
        """Return a language, and code in it that runs the export."""

    def check_prompt(self, folder: Path) -> None:
        self.prompting.check(tokenizer := load_tokenizer(ModelOptions(tokenizer=folder)))
        if self.had_images:
            self.prompting.check_images(tokenizer)

    def caveats(self) -> list[str]:
        """What could not travel, and so is left to whoever runs the export."""
        notes = []
        if stops := self.prompting.stop_strings:
            notes.append(f"Other programs must be told to stop at {', '.join(map(repr, stops))}.")
        if not self.carries_images and self.prompting.renderer.images.marker:
            notes.append("It takes only text: the programs that run this format read no images.")
        if self.spec.response_format:
            notes.append(
                "It was trained and scored under a response_format, which it need not obey "
                "unaided. Groupwise's own commands apply that. Other programs, and the example "
                "code, do not unless they are given it."
            )
        return notes

    @property
    def inexactness(self) -> str | None:
        """Why even float32 cannot match the policy, if it cannot."""
        if not capabilities(self.spec.backend).loads_with_pytorch:
            return None
        if self.spec.quantization == "8bit" or "quantization_config" in self.architecture:
            return "The quantised policy may round its activations too, which no export does."
        return None

    def exact_twin(self) -> ModelSpec:
        """Where there is such a reason, the model that the export does have to match."""
        from groupwise.backends.pytorch.exporting import float_base

        base = float_base(self.spec, self.scratch / "twin")
        return self.spec.replace(model=base, quantization="none")

    @cached_property
    def merged(self) -> Path:
        """The policy as a plain float32 model, from which the whole-model formats are made."""
        from groupwise.backends.pytorch.exporting import save_merged

        folder = self.scratch / "merged"
        save_merged(self.spec, folder)
        furnish_model(folder, self.prompting, self.generation)
        return folder


class Merged(Format):
    numbers: ClassVar = {None: "float32", 16: "bfloat16", 8: "int8", 4: "NF4"}
    carries_images = True

    def refuse(self) -> None:
        if self.bits in (4, 8):
            require("bitsandbytes", extra="qlora", purpose=f"--format merged --bits {self.bits}")

    def write(self, folder: Path, bits: int | None) -> None:
        from groupwise.backends.pytorch.exporting import save_rounded

        if bits is None:
            shutil.copytree(self.merged, folder, dirs_exist_ok=True)
        else:
            save_rounded(self.merged, folder, bits)
            furnish_model(folder, self.prompting, self.generation)

    def reload(self, folder: Path, groups: Sequence[TokenGroup]) -> Logprobs:
        alone = {"adapter": None, "quantization": "none", "backend": "pytorch"}
        # With no max_image_size, an image is read as the export's own processor files say.
        return logprobs(self.spec.replace(model=folder, max_image_size=None, **alone), groups)

    def example(self) -> tuple[str, str]:
        return self.usage.transformers(transformers_class(self.spec.model))


class Adapter(Format):
    numbers: ClassVar = {None: "float32"}
    carries_images = True

    def refuse(self) -> None:
        if self.spec.adapter is None:
            raise UsageError(
                "These weights are a whole model, not an adapter. Use --format merged."
            )

    def write(self, folder: Path, bits: int | None) -> None:
        if adapters.is_mlx_adapter(self.adapter) or self._names_text_model():
            adapters.write_peft(self._read(), folder)
        else:  # Copied, since PEFT's format holds more than plain factors.
            for file in [self.adapter / adapters.CONFIG, *self.adapter.glob("adapter_model.*")]:
                shutil.copyfile(file, folder / file.name)
        config = read_json(folder / adapters.CONFIG) | {"base_model_name_or_path": self.base}
        write_json(config, folder / adapters.CONFIG)
        furnish_adapter(folder, self.prompting, self.generation)

    def reload(self, folder: Path, groups: Sequence[TokenGroup]) -> Logprobs:
        return logprobs(self.spec.replace(adapter=folder), groups)

    def example(self) -> tuple[str, str]:
        is_bitsandbytes = capabilities(self.spec.backend).loads_with_pytorch
        quantization = self.spec.quantization if is_bitsandbytes else "none"
        return self.usage.peft(transformers_class(self.spec.model), quantization)

    def caveats(self) -> list[str]:
        how = self.spec.quantization
        quantised = f"It was trained on a {how} base, so other programs must load that as {how}."
        if not capabilities(self.spec.backend).loads_with_pytorch:
            quantised += " That is MLX's form, which only mlx-lm has."
        whole = (
            "Its layers have the multimodal model's names. Load the base with "
            "AutoModelForImageTextToText: on the text model alone, PEFT would apply nothing."
        )
        is_whole = "text_config" in self.architecture and type(self) is Adapter
        notes = [*super().caveats(), *[quantised] * (how != "none"), *[whole] * is_whole]
        if self.had_images and self.spec.max_image_size:
            notes.append(
                "Load the processor from the export. The base model's would show images at "
                f"another size than max_image_size={self.spec.max_image_size} did."
            )
        return notes

    def _names_text_model(self) -> bool:
        """Whether it was trained on a multimodal checkpoint's text model, loaded by itself."""
        if "text_config" not in self.architecture:
            return False
        try:
            return all(
                n.startswith("model.layers.") for n in adapters.read_adapter(self.adapter).layers
            )
        except UsageError:  # It holds more than plain factors.
            return False

    def _read(self) -> adapters.Adapter:
        adapter = adapters.read_adapter(self.adapter)
        if self._names_text_model():
            return adapter.renamed(lambda name: name.replace("model.", IN_TRANSFORMERS, 1))
        return adapter.renamed(lambda name: name.replace(IN_MLX, IN_TRANSFORMERS))

    @property
    def inexactness(self) -> str | None:
        return None  # It is loaded onto the policy's own base.

    @property
    def adapter(self) -> Path:
        return Path(self.spec.adapter or "")

    @property
    def base(self) -> str:
        model = Path(self.spec.model)
        return str(model.resolve() if model.exists() else self.spec.model)


class MlxAdapter(Adapter):
    carries_images = False

    def refuse(self) -> None:
        super().refuse()
        require("mlx_lm", extra="mlx", purpose="--format mlx-adapter")

    def write(self, folder: Path, bits: int | None) -> None:
        adapter = replace(self._read(), base=self.base)
        adapters.write_mlx(adapter, folder)
        furnish_adapter(folder, self.prompting, self.generation)

    def reload(self, folder: Path, groups: Sequence[TokenGroup]) -> Logprobs:
        from groupwise.backends.mlx.conversion import stock_logprobs

        return stock_logprobs(self.base, folder, groups)

    def example(self) -> tuple[str, str]:
        return self.usage.mlx(is_adapter=True)

    def caveats(self) -> list[str]:
        if self.prompting.template() == load_tokenizer(ModelSpec(model=self.base)).chat_template:
            return super().caveats()
        return [
            *super().caveats(),
            "mlx-lm takes its chat template from the base model, not from an adapter. Pass it the "
            "export's chat_template.jinja, or use --format mlx.",
        ]

    @property
    def inexactness(self) -> str | None:
        if self.spec.quantization != "none":
            return "mlx-lm loads the base model as it is stored, not as the run quantised it."
        return None

    def exact_twin(self) -> ModelSpec:
        return self.spec.replace(quantization="none")


class Mlx(Format):
    numbers: ClassVar = {None: "float32", 16: "bfloat16", 8: "affine 8-bit", 4: "affine 4-bit"}

    def refuse(self) -> None:
        require("mlx_lm", extra="mlx", purpose="--format mlx")

    def write(self, folder: Path, bits: int | None) -> None:
        from groupwise.backends.mlx.conversion import convert

        weights = shutil.ignore_patterns("model*.safetensors*")
        shutil.copytree(self.merged, folder, ignore=weights, dirs_exist_ok=True)
        left = convert(self.merged, folder, bits)
        self.unrounded = f"but {left} layers stay in bfloat16" if left else None

    def reload(self, folder: Path, groups: Sequence[TokenGroup]) -> Logprobs:
        from groupwise.backends.mlx.conversion import stock_logprobs

        return stock_logprobs(str(folder), None, groups)

    def example(self) -> tuple[str, str]:
        return self.usage.mlx(is_adapter=False)

    def caveats(self) -> list[str]:
        short = (
            "mlx-lm cannot switch between a long rope's two sets of factors. The export has those "
            "that training used, so keep texts within original_max_position_embeddings."
        )
        return [*super().caveats(), *[short] * has_long_rope(self.architecture)]


class Gguf(Format):
    numbers: ClassVar = {None: "F32", 16: "F16", 8: "Q8_0", 4: "Q4_0"}

    def refuse(self) -> None:
        require("gguf", extra="gguf", purpose="--format gguf")
        from groupwise.export.gguf.architecture import check_architecture
        from groupwise.export.gguf.vocabulary import Vocabulary

        check_architecture(self.architecture)
        self._vocabulary = Vocabulary(self.prompting, self.generation.get("eos_token_id", []))
        stops = [*self.usage.stop_strings, *self._vocabulary.spare_stops]
        self.usage = replace(self.usage, stop_strings=stops)
        self._modelfile, self._left_out = modelfile(
            self.destination.weights, self.prompting, self.usage
        )

    def write(self, folder: Path, bits: int | None) -> None:
        from groupwise.export.gguf.writing import write_gguf

        left = write_gguf(self.merged, self._vocabulary, folder / self.destination.weights, bits)
        self.unrounded = f"but {left} matrices stay in F16" if left else None
        (folder / self.destination.modelfile).write_text(self._modelfile, "utf-8")

    def reload(self, folder: Path, groups: Sequence[TokenGroup]) -> Logprobs:
        from groupwise.backends.pytorch.exporting import assemble
        from groupwise.export.gguf.reading import read_gguf

        stored = read_gguf(folder / self.destination.weights)
        self._stored_template = stored.chat_template  # Reading a vocabulary takes seconds.
        model = assemble(stored.architecture, stored.tensors, stored.rope_divisors)
        return logprobs(ModelSpec(model=model, fast_path=False, backend="pytorch"), groups)

    def example(self) -> tuple[str, str]:
        return self.usage.gguf(self.destination)

    def check_prompt(self, folder: Path) -> None:
        self.prompting.check(self.prompting.tokenizer, self._stored_template)

    def caveats(self) -> list[str]:
        stops = ", ".join(map(repr, self.usage.stop_strings))
        told = f"GGUF has no place for stop strings, so llama.cpp must be told to stop at {stops}."
        return [*[told] * bool(stops), *self._left_out]


FORMATS: dict[str, type[Format]] = {
    "merged": Merged,
    "adapter": Adapter,
    "mlx": Mlx,
    "mlx-adapter": MlxAdapter,
    "gguf": Gguf,
}
