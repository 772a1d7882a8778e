"""The code in a model card that runs an export as its run was evaluated."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from groupwise.data.images.markers import MARKER
from groupwise.export.destination import Destination
from groupwise.export.images import ImagePlace

QUESTION = "Your question"

_QUANTIZATION = {
    "4bit": 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True',
    "8bit": "load_in_8bit=True, llm_int8_threshold=0.0",
}
_READING_IMAGES = [
    "# Training resized images with Pillow, and torchvision's pixels differ a little.",
    'processor = AutoProcessor.from_pretrained(folder, backend="pil")',
    "tokenizer = processor.tokenizer",
]


@dataclass(frozen=True)
class Usage:
    """Each method returns a language and code in it, to be run in the export's folder."""

    generation: Mapping[str, Any]
    """The contents of generation_config.json."""
    stop_strings: Sequence[str]
    question: str = QUESTION
    image_place: ImagePlace | None = None
    """Where an image goes beside the question, if the run had images."""

    @property
    def sampling(self) -> dict[str, float]:
        """The temperature and the cuts, for programs in which temperature 0 is greedy."""
        if not self.generation.get("do_sample"):
            return {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # transformers'.
        return {name: self.generation.get(name, value) for name, value in defaults.items()}

    @property
    def max_tokens(self) -> int:
        return int(self.generation["max_new_tokens"])

    @property
    def repetition_penalty(self) -> float:
        return float(self.generation.get("repetition_penalty", 1))

    def transformers(self, auto_class: str) -> tuple[str, str]:
        imports = [f"from transformers import {auto_class}, {self._reader}"]
        return self._python(imports, [f"model = {auto_class}.from_pretrained(folder)"])

    def peft(self, auto_class: str, quantization: str) -> tuple[str, str]:
        names, options = [auto_class, self._reader, "GenerationConfig"], 'dtype="float32"'
        loading = ["name = PeftConfig.from_pretrained(folder).base_model_name_or_path"]
        if arguments := _QUANTIZATION.get(quantization):
            names.insert(2, "BitsAndBytesConfig")
            loading.append(f"quantization = BitsAndBytesConfig({arguments})")
            options += ", quantization_config=quantization"
        loading += [
            f"base = {auto_class}.from_pretrained(name, {options})",
            "# PEFT does not read an adapter's generation_config.json.",
            "base.generation_config = GenerationConfig.from_pretrained(folder)",
            "model = PeftModel.from_pretrained(base, folder)",
        ]
        imports = [
            "from peft import PeftConfig, PeftModel",
            f"from transformers import {', '.join(names)}",
        ]
        return self._python(imports, loading)

    @property
    def _reader(self) -> str:
        return "AutoProcessor" if self.image_place else "AutoTokenizer"

    def _python(self, imports: Sequence[str], loading: Sequence[str]) -> tuple[str, str]:
        # In generation_config.json, stop strings would make `generate` fail without a tokenizer.
        stops = f", stop_strings={list(self.stop_strings)!a}, tokenizer=tokenizer"
        name, reading = "tokenizer", ["tokenizer = AutoTokenizer.from_pretrained(folder)"]
        if self.image_place:
            name, reading = "processor", _READING_IMAGES
        lines = [
            *imports,
            "",
            'folder = "."',
            *reading,
            *loading,
            "",
            self._messages(),
            f"inputs = {name}.apply_chat_template(",
            "    messages, add_generation_prompt=True, tokenize=True, return_dict=True, "
            'return_tensors="pt"',
            ").to(model.device)",
            f"output = model.generate(**inputs{stops * bool(self.stop_strings)})",
            'written = output[0, inputs["input_ids"].shape[1] :]',
            "reply = tokenizer.decode(written, skip_special_tokens=True)",
            "print(reply)",
        ]
        return "python", "\n".join(lines)

    def mlx(self, *, is_adapter: bool) -> tuple[str, str]:
        imports = [
            "from mlx_lm import load, stream_generate",
            "from mlx_lm.sample_utils import make_sampler",
        ]
        loading = ["model, tokenizer = load(folder)"]
        if is_adapter:
            imports = [
                "import json",
                "from pathlib import Path",
                "",
                *imports,
                "from mlx_lm.utils import load_tokenizer",
            ]
            loading = [
                'base = json.loads(Path(folder, "adapter_config.json").read_text())["model"]',
                "model, _ = load(base, adapter_path=folder)",
                "# mlx-lm would take the chat template and the end tokens from the base model.",
                "tokenizer = load_tokenizer(Path(folder), "
                f"eos_token_ids={self.generation.get('eos_token_id')})",
            ]
        sampler = "temp={temperature}, top_k={top_k}, top_p={top_p}, min_p={min_p}"
        stopping = [
            f"    if any(stop in reply for stop in {list(self.stop_strings)!a}):",
            "        break",
        ]
        lines = [
            *imports,
            "",
            'folder = "."',
            *loading,
            "",
            self._messages(),
            "prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)",
            f"sampler = make_sampler({sampler.format(**self.sampling)})",
            'reply = ""',
            "for piece in stream_generate(model, tokenizer, prompt, "
            f"max_tokens={self.max_tokens}, sampler=sampler):",
            "    reply += piece.text",
            *stopping * bool(self.stop_strings),
            "print(reply)",
        ]
        return "python", "\n".join(lines)

    def gguf(self, destination: Destination) -> tuple[str, str]:
        server = ["llama-server", "-m", f"./{destination.weights}", "-n", str(self.max_tokens)]
        server += ["--temp", str(self.sampling["temperature"])]
        for cut in ("top_k", "top_p", "min_p") if self.sampling["temperature"] else ():
            server += [f"--{cut.replace('_', '-')}", str(self.sampling[cut])]
        ollama = ["ollama", "create", "my-model", "-f", f"./{destination.modelfile}"]
        return "sh", f"{shlex.join(server)}\n# Or:\n{shlex.join(ollama)}"

    def _messages(self) -> str:
        if not self.image_place:
            return f'messages = [{{"role": "user", "content": {self.question!a}}}]'
        pieces = re.split(f"({MARKER})", self.question)
        if len(pieces) == 1:
            pieces = ["", MARKER, *pieces] if self.image_place == "before" else [*pieces, MARKER]
        parts = ", ".join(
            "image" if number % 2 else f'{{"type": "text", "text": {piece!a}}}'
            for number, piece in enumerate(pieces)
            if piece
        )
        lines = [
            'image = {"type": "image", "path": "image.png"}',
            f"content = [{parts}]",
            'messages = [{"role": "user", "content": content}]',
        ]
        return "\n".join(lines)
