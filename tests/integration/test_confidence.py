"""A reply's confidence is the probability that transformers' own forward pass gives it."""

import csv
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import groupwise
from groupwise.eval import answerer

PROMPTS = ["Say 1", "Say it again", "Hi"]


@pytest.fixture(scope="module")
def model_folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    tiny.model(vocab_size=tiny.BYTE_VOCABULARY).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def sampled(monkeypatch):
    """The groups whose confidence has been asked for."""
    groups, confidence_of = [], answerer.confidence_of
    monkeypatch.setattr(answerer, "confidence_of", lambda g: groups.append(g) or confidence_of(g))
    return groups


def probabilities(model_folder, group):
    """Return the probability [tokens, vocabulary] of every token at each place of the reply."""
    ids = torch.tensor([group.prompt_ids + group.completions[0].ids])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model_folder)(ids).logits
    return logits[0, len(group.prompt_ids) - 1 : -1].double().softmax(-1)


@pytest.mark.parametrize("options", [{}, {"fast_path": False}, {"temperature": 1, "top_k": 3}])
def test_it_is_the_product_of_the_tokens_probabilities(model_folder, sampled, options):
    start = groupwise.generate(model_folder, PROMPTS, max_completion_length=3, **options)
    stop = [text[-1] for text in start]
    replies = groupwise.generate(model_folder, PROMPTS, confidence=True, stop=stop, **options)
    assert max(len(group.completions[0].ids) for group in sampled) > 1
    for (text, confidence), group in zip(replies, sampled, strict=True):
        (reply,), table = group.completions, probabilities(model_folder, group)
        expected = math.prod(row[token].item() for row, token in zip(table, reply.ids, strict=True))
        assert (text, confidence) == (reply.text, pytest.approx(expected, rel=1e-3))


def test_under_a_format_it_is_the_share_among_the_allowed_replies(model_folder, sampled, tiny):
    labels = ["a", "b", "7"]
    replies = groupwise.generate(model_folder, PROMPTS, confidence=True, response_format=labels)
    ids = tiny.byte_tokenizer().convert_tokens_to_ids(labels)
    for reply, group in zip(replies, sampled, strict=True):
        first = probabilities(model_folder, group)[0, ids]
        assert reply == (
            labels[first.argmax()],
            pytest.approx(float(first.max() / first.sum()), rel=1e-3),
        )


def test_a_file_gets_a_column_and_a_reply_that_is_cut_off_has_none(model_folder, cli):
    Path("in.csv").write_text("prompt,confidence\nHi,mine\n,blank\n")
    command = ("generate", "--model", model_folder, "--confidence")
    assert (
        cli(*command, "response_format=a,b", "--data", "in.csv", "--output", "out.csv").status == 0
    )
    answered, blank = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    _, expected = groupwise.generate(model_folder, "Hi", confidence=True, response_format="a,b")
    assert (answered["confidence"], float(answered["new_confidence"])) == ("mine", expected)
    assert blank["new_confidence"] == ""
    assert cli(*command, "max_completion_length=1", "Hi").out.endswith("\nConfidence: 0\n")
    assert "would distort" in cli(*command, "temperature=0.5", "Hi").err
