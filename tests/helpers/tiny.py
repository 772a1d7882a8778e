"""Tiny models and a tokenizer, built on the spot, and plain references to test against."""

import string
from dataclasses import replace
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from groupwise import Config, Trainer
from groupwise.algorithm.samples import build_samples
from groupwise.backends import load_backend, load_model
from groupwise.types import (
    Completion,
    Group,
    ModelInput,
    Problem,
    Sample,
    SampleGroup,
    SamplingParams,
    StopRule,
)

PAD, BOS, EOS, TURN = range(4)
PIECES = ["<pad>", "<s>", "</s>", "<turn>", *string.printable[:97], "ab"]
VOCABULARY = len(PIECES)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
WINDOW = 5

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # Large enough that a wrong mask or position shows.
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
_MIXED = {
    **_LLAMA,
    "head_dim": 8,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 16}
_DELTA = {
    **_LLAMA,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "initializer_range": 0.1,  # Its gated norm magnifies gradients, and their rounding with them.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {**PLAIN_ROPE, "partial_rotary_factor": 0.5},
}
FAST = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 16},
    "gemma3_text": _MIXED,
    "mistral": {**_LLAMA, "sliding_window": WINDOW},
    "phi3": _LLAMA,
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "granite": {**_LLAMA, "logits_scaling": 4.0},
    "cohere": {**_LLAMA, "logit_scale": 0.5},
    "gpt_oss": {**_MIXED, "num_local_experts": 2, "num_experts_per_tok": 1},
    "qwen3_moe": {**_LLAMA, **_EXPERTS, "head_dim": 8},
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, **SHARED_EXPERT},
    "lfm2": {
        **_LLAMA,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_auto_adjust_ff_dim": False,
    },
    "gemma4_text": {
        **_MIXED,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 3.0,
        "initializer_range": 0.1,
    },
}
HYBRID = ("qwen3_5_text", "lfm2", "gemma4_text")
FOR_MLX = {
    # Not mlx-lm's default, which it would take for one that it failed to read.
    "llama": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    # mlx-lm rounds the square root of the width to bfloat16.
    "gemma3_text": {"hidden_size": 64},
}
PLAIN = {
    "mamba": {"state_size": 4},
    "bloom": {},
}


def tokenizer(template=TEMPLATE, **special):
    """A token per character and one merge, "ab". Like many real ones, it adds a BOS."""
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, [("a", "b")]))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"} | special
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, extra_special_tokens=["<turn>"], **tokens
    )


def model(kind="llama", **changes):
    config = AutoConfig.for_model(kind, **COMMON | (FAST | PLAIN)[kind] | changes)
    torch.manual_seed(0)
    attention = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    return AutoModelForCausalLM.from_config(config, **attention).eval()


def saved_in_bfloat16(folder, kind="llama", **changes):
    model(kind, **changes).bfloat16().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def classifier(folder, kind="llama", labels=1, template=TEMPLATE, **changes):
    """Saves a sequence classifier with its tokenizer, and returns it."""
    settings = COMMON | FAST.get(kind, {"intermediate_size": 48}) | changes
    config = AutoConfig.for_model(kind, num_labels=labels, **settings)
    torch.manual_seed(0)
    made = AutoModelForSequenceClassification.from_config(config).eval()
    made.save_pretrained(folder)
    tokenizer(template, **({"sep_token": "<turn>"} if kind == "bert" else {})).save_pretrained(
        folder
    )
    return made


def scripted_model(script):
    """A GPT-2 that says `script[i]` after position i, whatever it has read."""
    gpt2 = model("gpt2", hidden_size=64, tie_word_embeddings=False)
    with torch.no_grad():
        for name, parameter in gpt2.named_parameters():
            parameter.fill_(float("ln_" in name and name.endswith("weight")))
        for position, token in enumerate(script):
            gpt2.transformer.wpe.weight[position, position] = 1
            gpt2.lm_head.weight[token, position] = 10
    return gpt2


def ids_of(text):
    return tuple(PIECES.index(character) for character in text)


def config(source="llama", **options):
    loaded = model(source) if isinstance(source, str) else source
    defaults = {"tokenizer": tokenizer(), "group_size": 4, "max_completion_length": 8}
    return Config(model=loaded, **defaults | options)


def trainer(source="llama", **options):
    return Trainer(config(source, **options))


def backend(source="llama", **options):
    """A back end whose adapter has moved away from its reference."""
    built = load_backend(config(source, **options))
    disturb(built.model.policy.model)
    return built


def frozen(spec):
    """A model that only samples and scores, with the parts of a back end that tests reach for."""
    loaded = load_model(spec)
    return SimpleNamespace(model=loaded, sampler=loaded.sampler, info=loaded.info)


def backend_of(a_trainer):
    return a_trainer._parts.backend


def disturb(peft_model, size=0.03):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in peft_model.named_parameters():
            if "lora_B" in name:
                parameter.copy_(size * torch.randn(parameter.shape, generator=generator))


class _Widened(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def compute_in_float64(a_backend):
    """Also where the model's code asks for float32."""
    policy = a_backend.model.policy
    policy.model.double()
    policy.reference = {name: weight.double() for name, weight in policy.reference.items()}
    narrow = a_backend.learner.forward_backward

    def forward_backward(*arguments):
        with _Widened():
            return narrow(*arguments)

    a_backend.learner.forward_backward = forward_backward


def gradients(a_backend):
    return torch.cat([p.grad.flatten() for p in a_backend.model.policy.trainable.values()])


def weights(a_backend):
    return torch.cat([p.detach().flatten() for p in a_backend.model.policy.trainable.values()])


def own_logprobs(a_model, prompt_ids, ids, temperature=1.0):
    """The stock forward pass over one unpadded sequence."""
    logits = a_model(input_ids=torch.tensor([[*prompt_ids, *ids]])).logits[0].float()
    logprobs = (logits[len(prompt_ids) - 1 : -1] / temperature).log_softmax(-1)
    return logprobs[range(len(ids)), list(ids)]


def scored(a_backend, groups, plan):
    """The policy's and the reference's log-probabilities, as the learner gets them."""
    policy, reference, tokens = {}, {}, [group.tokens for group in groups]

    def keep(indices, outputs):
        for found, joined in ((policy, outputs.logprobs), (reference, outputs.reference)):
            if joined is not None:
                pieces = joined.detach().split([len(tokens[g].completions[i]) for g, i in indices])
                found.update(zip(indices, pieces, strict=True))

    a_backend.model.scorer.score(tokens, plan, keep)
    return [torch.cat([f[at] for at in sorted(f)]) if f else None for f in (policy, reference)]


def logprobs(a_model, groups):
    """(prompt, completion, log-probabilities) for each sample."""
    found = a_model.logprobs([group.tokens for group in groups])
    return [
        (group.prompt.ids, each.ids, values)
        for group, own in zip(groups, found, strict=True)
        for each, values in zip(group.samples, own, strict=True)
    ]


def step(a_backend, groups, rate, number=0):
    """One optimiser step. Returns the loss, the sums of the KL and of clipping, and the norm."""
    sums = a_backend.learner.forward_backward(groups, number).sums
    norm = a_backend.learner.optimizer_step(sums.loss, rate)
    return SimpleNamespace(**sums._asdict(), grad_norm=norm)


def sample_of(ids, advantage=1.0, weight=0.05):
    weights = (weight,) * len(ids)
    return Sample(tuple(ids), (advantage,) * len(ids), weights, weights, (0.0,) * len(ids))


def samples_of(groups, advantages, options, max_length=8):
    return build_samples(dict(enumerate(groups)), advantages, {}, options, max_length)[0]


def random_groups(
    rng, prompt_lengths=(9, 14, 6), shared=4, size=3, longest=12, letters=VOCABULARY - 4
):
    def draw(count):
        return tuple(4 + rng.randrange(letters) for _ in range(count))

    prefix = draw(shared)
    return [
        SampleGroup(
            ModelInput((prefix + draw(length))[:length]),
            tuple(sample_of(draw(rng.randint(1, longest)), rng.gauss()) for _ in range(size)),
        )
        for length in prompt_lengths
    ]


def stop_below(bound):
    """Any lower id ends a completion, so lengths differ."""
    return StopRule(frozenset(range(bound)))


def sample(a_backend, prompts, count=3, max_tokens=12, temperature=1.0, stop_below=12, **cuts):
    """For each prompt, the outputs of a group."""
    params = SamplingParams(max_tokens, temperature, stop=StopRule(frozenset(range(stop_below))))
    requests = [
        a_backend.sampler.submit(
            ModelInput(tuple(ids)), replace(params, seed=(0, number), index=index, **cuts)
        )
        for number, ids in enumerate(prompts)
        for index in range(count)
    ]
    outputs = a_backend.sampler.wait(requests)
    return [outputs[start : start + count] for start in range(0, len(outputs), count)]


def group(prompt_ids, *completions, truncated=(), version=0):
    return Group(
        Problem("prompt"),
        tuple(prompt_ids),
        tuple(
            Completion(
                tuple(ids),
                (-1.0,) * len(ids),
                (True,) * len(ids),
                "length" if index in truncated else "stop",
                version,
            )
            for index, ids in enumerate(completions)
        ),
    )


def as_sampled(a_model, prompt_ids, completions, temperature):
    """A group as if `a_model` had written these completions."""
    made = group(prompt_ids, *completions)
    values = [own_logprobs(a_model, prompt_ids, ids, temperature).tolist() for ids in completions]
    pairs = zip(made.completions, values, strict=True)
    return replace(made, completions=tuple(replace(c, logprobs=tuple(v)) for c, v in pairs))


def byte_tokenizer(template=TEMPLATE, added=()):
    """A token for each byte and a few merges, as a response format needs. `added` follow them."""
    pieces = [*PIECES[:4], *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [("a", "b"), ('"', ":"), ('"', ","), ("{", '"'), ('"', "}"), ("Ġ", '"'), ("e", "s")]
    pieces += map("".join, merges)
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    made = PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, extra_special_tokens=["<turn>"], **tokens
    )
    made.add_tokens(list(added))
    return made


BYTE_VOCABULARY = 277
"""More than `byte_tokenizer` has, as many real models do, and no multiple of 8."""
