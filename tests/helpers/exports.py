"""What the tests of export and merge share: real kinds of tokenizer, runs, and stock loading."""

import json
import re

import torch
from peft import PeftModel
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import groupwise
from groupwise.rollout.rendering import Renderer
from groupwise.types import Problem
from tests.helpers import tiny
from tests.helpers.task import HELD_OUT, ROWS

SPECIAL = tiny.PIECES[:4]
SIZE = 384
TEXT = "Say it: the seven theatres aren't there, so 1234 + 5678 is 6912.\n\nThen  say (that)."
# Each of these would end a string, or start a directive, in Jinja, Go, Markdown or a Modelfile.
AWKWARD = 'It\'s {{ 7 * 7 }} {% raw %} \\boxed{} """\nFROM x\n``` é😀 #} %}'
IDS = torch.randint(4, tiny.VOCABULARY, (1, 24), generator=torch.Generator().manual_seed(0))


def byte_level(splitting, template=tiny.TEMPLATE):
    """Byte-level BPE that splits text as the family of that name does."""
    if splitting in ("gpt-2", "smollm"):
        steps = [pre_tokenizers.Digits(individual_digits=True)] * (splitting == "smollm")
    else:
        digits = r"|\p{N}{1,3}|" if splitting == "llama-bpe" else r"|\p{N}|"
        pattern = Regex(PRETOKENIZE_REGEX.replace(r"|\p{N}|", digits))
        steps = [pre_tokenizers.Split(pattern, "isolated")]
    in_words = splitting in ("gpt-2", "smollm")
    core = Tokenizer(models.BPE(ignore_merges=splitting == "llama-bpe"))
    # Learned without splitting, so that any other way of splitting gives other tokens.
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    _learn(core, pre_tokenizers.ByteLevel.alphabet())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=in_words)]
    )
    core.decoder = decoders.ByteLevel()
    if splitting == "llama-bpe":
        core.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", tiny.BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=template,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=["<turn>"],
    )


def sentencepiece(template=tiny.TEMPLATE, **options):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    _learn(core, [])
    learned = json.loads(core.to_str())["model"]
    pieces = [*learned["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    return LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[tuple(pair) for pair in learned["merges"]],
        chat_template=template,
        unk_token="<pad>",
        extra_special_tokens=["<turn>"],
        add_bos_token=True,
        **options,
    )


def _learn(core, alphabet):
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([TEXT, *TEXT.split()], trainer)


def save_model(folder, kind="llama", tokenizer=None, **changes):
    """Wide enough to quantise, and with no bias or norm left at a value that would hide it."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": SIZE}
    model = tiny.model(kind, **sizes | {"initializer_range": 0.1} | changes)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn(parameter.shape))
    model.save_pretrained(folder)
    (tokenizer or byte_level("qwen2" if "qwen" in kind else "llama-bpe")).save_pretrained(folder)
    return str(folder)


def spread(completions, **_):
    """Leaves no group flat, so that every step moves the weights."""
    return [index % 2 for index in range(len(completions))]


def train(model, output, **options):
    defaults = {
        "data": ROWS,
        "rewards": [spread],
        "steps": 1,
        "prompts_per_step": 1,
        "group_size": 2,
        "max_completion_length": 4,
        "eval_max_completion_length": 2,
        "learning_rate": 1e-2,
        "fast_path": False,
    }
    if "eval_every" in options:
        defaults |= {"eval_data": HELD_OUT[:3]}
    return groupwise.train(model=model, output=output, **defaults | options)


def stock(model, adapter=None, **options):
    loaded = AutoModelForCausalLM.from_pretrained(model, **options)
    return PeftModel.from_pretrained(loaded, adapter) if adapter else loaded


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits[0].float()


def gap(first, second):
    return float((first - second).abs().max())


def training_ids(config, prompt):
    renderer = Renderer(config)
    return list(renderer.encode([Problem(prompt)])[0].ids)


def reported_difference(out):
    return float(re.search(r"policy's by (\S+) a token", out)[1])


ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
PROMPT = {"system_prompt": AWKWARD, "prompt_template": "Q: {prompt} \\boxed{}"}
CHAT = [{"role": "user", "content": "Say it"}]
