"""Tiny vision-language checkpoints with their processors, and transformers' own pass over them."""

import json
import random
from pathlib import Path

import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from groupwise.system.images import as_png, data_url, read_image
from tests.helpers import tiny

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_TILED = {
    "marker": "<image>",
    "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
    "settings": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
}
_GRID = {
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "settings": {"patch_size": 4, "min_pixels": 64, "max_pixels": 2048},
}
_SQUARE = {
    "marker": "<start_of_image>",
    "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "settings": {"size": {"height": 16, "width": 16}},
}
PLACEHOLDER = len(tiny.byte_tokenizer())
_SIZES = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.3}
_SIGLIP = _SIZES | {"num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 16}
_SIGLIP |= {"patch_size": 4}
_QWEN = _SIZES | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
_QWEN3 = _QWEN | {"num_position_embeddings": 16}


def _rope(sections, **more):
    return {"rope_parameters": tiny.PLAIN_ROPE | {"mrope_section": sections} | more}


_SMOL = tiny.FAST["llama"] | {"model_type": "llama"}, _SIGLIP, {"scale_factor": 2}
_QWEN3_5 = tiny.FAST["qwen3_5_text"] | _rope([2, 1, 1], partial_rotary_factor=0.5)
FAMILIES = {
    "idefics3": (_TILED, "Idefics3", "Idefics3", *_SMOL),
    "smolvlm": (_TILED, "SmolVLM", "Idefics3", *_SMOL),  # Its own processor needs num2words.
    "qwen2_5_vl": (
        *(_GRID, "Qwen2VL", "Qwen2_5_VL", tiny.FAST["qwen2"] | _rope([2, 1, 1])),
        *(_QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}, {}),
    ),
    "qwen3_vl": (
        *(_GRID, "Qwen2VL", "Qwen3VL", tiny.FAST["qwen3"] | _rope([4, 2, 2])),
        *(_QWEN3 | {"deepstack_visual_indexes": [0, 1]}, {}),
    ),
    "qwen3_5": (_GRID, "Qwen2VL", "Qwen3VL", _QWEN3_5, _QWEN3, {}),
    "qwen3_5_moe": (_GRID, "Qwen2VL", "Qwen3VL", _QWEN3_5 | tiny.SHARED_EXPERT, _QWEN3, {}),
    "gemma3": (
        *(_SQUARE, "Gemma3", "Gemma3", tiny.FAST["gemma3_text"] | {"num_hidden_layers": 3}),
        *(_SIGLIP, {"mm_tokens_per_image": 16}),
    ),
}
"""The kind of format, the names of the two processors, and the three parts of the config."""


def publish(folder, kind="idefics3", dtype=torch.float32):
    """Save a model with its tokenizer and image processor, and return the folder's name."""
    form, image_processor, _, text, vision, rest = FAMILIES[kind]
    tokenizer = tiny.byte_tokenizer(_TEMPLATE.replace("MARKER", form["marker"]))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>", *form["tokens"]]})
    text = tiny.COMMON | text | {"vocab_size": len(tokenizer)}
    if kind == "gemma3":
        text["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    placeholder = {"image_token_index" if kind == "gemma3" else "image_token_id": PLACEHOLDER}
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, pad_token_id=tiny.PAD, **placeholder, **rest
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    if kind == "gemma3":  # It starts at zero, and every image would look the same.
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = form["settings"]
    getattr(transformers, f"{image_processor}ImageProcessorPil")(**settings).save_pretrained(folder)
    return str(folder)


def publish_for_turns(folder, kind="idefics3"):
    """As `publish`, with a template that ends a turn with the model's stop token."""
    template = Path(publish(folder, kind), "chat_template.jinja")
    template.write_text(template.read_text().replace("<turn>", "</s>"))
    return str(folder)


def publish_with_processor(folder, kind="idefics3", *, is_nested=False):
    """With a processor's files, and a chat_template.json beside them, as SmolVLM has."""
    base = publish_for_turns(folder, kind)
    whole = processor(base)
    whole.tokenizer.save_pretrained(base)
    name = {"processor_class": type(whole).__mro__[1].__name__}
    settings = name | {"image_seq_length": 16, "image_seq_len": 4}
    images = Path(base, "preprocessor_config.json")
    if is_nested:
        settings["image_processor"] = json.loads(images.read_text())
        images.unlink()
    Path(base, "processor_config.json").write_text(json.dumps(settings))
    template = {"chat_template": whole.tokenizer.chat_template}
    Path(base, "chat_template.json").write_text(json.dumps(template))
    return base


def picture(seed, size=(24, 16)):
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def image(seed, size=(24, 16)):
    return read_image(data_url(as_png(picture(seed, size))))


def processor(folder):
    """Transformers' processor for a folder, without Qwen's part for video: it needs torchvision."""
    config = AutoConfig.from_pretrained(folder)
    form, _, name, *_ = FAMILIES[config.model_type]

    class WithoutVideo(getattr(transformers, f"{name}Processor")):
        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer", "video_processor"][: 2 + (form is _GRID)]

        def check_argument_for_proper_class(self, *_):
            pass

    names = dict(zip(("image_token", "boi_token", "eoi_token"), form["tokens"], strict=False))
    named = {"extra_special_tokens": names} if form is _SQUARE else {}
    tokenizer = AutoTokenizer.from_pretrained(folder, **named)
    lengths = {"image_seq_length": 16} if form is _SQUARE else {"image_seq_len": 4}
    images = AutoImageProcessor.from_pretrained(folder, backend="pil")
    return WithoutVideo(images, tokenizer, chat_template=tokenizer.chat_template, **lengths)


def stock_inputs(a_processor, parts):
    """What transformers gives a model for one user turn of texts and pictures."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in parts
    ]
    text = a_processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    pictures = [part for part in parts if not isinstance(part, str)]
    return a_processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt")


def stock_conversation(a_processor, messages, pictures):
    """What transformers gives a model for messages in its own form."""
    text = a_processor.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    return a_processor(text=[text], images=[pictures], return_tensors="pt")


def stock_inputs_for_ids(a_processor, ids, pictures):
    """The same for token ids with sampled turns, which no text would be tokenised as."""
    inputs, ids = dict(stock_inputs(a_processor, pictures)), torch.tensor([ids])
    kinds = inputs.keys() & {"token_type_ids", "mm_token_type_ids"}
    inputs |= dict.fromkeys(kinds, (ids == PLACEHOLDER).long())
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def own_logprobs(model, inputs, ids, temperature=1.0):
    """The stock forward pass over `stock_inputs` and a completion."""
    reply, whole = torch.tensor([ids]), dict(inputs)
    after = {"input_ids": reply, "attention_mask": torch.ones_like(reply)}
    after |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(reply))
    whole |= {name: torch.cat([whole[name], after[name]], 1) for name in whole.keys() & after}
    logits = model(**whole, use_cache=False).logits[0, -len(ids) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(ids)), list(ids)]
