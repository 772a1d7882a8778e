"""One step on completions with masked spans, against autograd on the stock forward pass."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from peft import PeftModel
from transformers import AutoModelForCausalLM

from groupwise import Config
from groupwise.backends import load_backend
from groupwise.backends.common.tensor_files import read_tensors
from tests.helpers import tiny

# They share beginnings, so a node of the trie is masked for one completion and live for another.
# The last two have the same tokens, and differ only in their masks.
COMPLETIONS = [
    ((20, 21, 22, 23, 24, 25), "110011", 1.0),
    ((20, 21, 22, 30, 31), "11111", -0.5),
    ((20, 21, 22, 23, 40, 41, 42), "1000101", 0.7),
    ((20, 21, 22, 23, 40, 41, 42), "1110001", -1.2),
]
PROMPTS = [(4, 5, 6, 7), (4, 5, 8), (4, 9, 10, 11, 12)]


def samples(config):
    groups = []
    for prompt in PROMPTS:
        group = tiny.group(prompt, *(ids for ids, _, _ in COMPLETIONS))
        masked = [
            replace(each, loss_mask=tuple(flag == "1" for flag in mask))
            for each, (_, mask, _) in zip(group.completions, COMPLETIONS, strict=True)
        ]
        groups.append(replace(group, completions=tuple(masked)))
    advantages = [[advantage for *_, advantage in COMPLETIONS]] * len(groups)
    return tiny.samples_of(groups, advantages, config)


def config(model, adapter, **options):
    """With no momentum and no clipping, AdamW's saved mean is the gradient itself."""
    plain = {"dtype": "float32", "adam_beta1": 0, "max_grad_norm": 0}
    return Config(model=model, adapter=adapter, **plain | options)


def assert_gradient(backend, config):
    tiny.step(backend, samples(config), 1e-3)
    with tempfile.TemporaryDirectory() as folder:
        backend.learner.save_state(Path(folder))
        saved = read_tensors(Path(folder, "learner.safetensors"))

    base = AutoModelForCausalLM.from_pretrained(config.model)
    stock = PeftModel.from_pretrained(base, config.adapter, is_trainable=True)
    terms = [
        -advantage * logprob
        for prompt in PROMPTS
        for ids, mask, advantage in COMPLETIONS
        for logprob, flag in zip(tiny.own_logprobs(stock, prompt, ids), mask, strict=True)
        if flag == "1"
    ]
    (sum(terms) / len(terms)).backward()
    expected = {name: p.grad.numpy() for name, p in stock.named_parameters() if p.requires_grad}
    assert max(np.abs(gradient).max() for gradient in expected.values()) > 1e-2
    for name, gradient in expected.items():
        np.testing.assert_allclose(saved[f"exp_avg/{name}"], gradient, atol=1e-5, err_msg=name)


def step(model, adapter, backend, micro_batch_tokens):
    settings = config(model, adapter, backend=backend, micro_batch_tokens=micro_batch_tokens)
    assert_gradient(load_backend(settings), settings)
