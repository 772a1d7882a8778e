"""Tasks that ask a model in this process."""

import math

import pytest

from tests.helpers import tiny
from tests.helpers.maths import (
    scores,
)


def test_a_local_model_can_be_the_judge():
    tiny.tokenizer("{{ messages[-1].content[:5] }}").save_pretrained("judge")
    model = tiny.scripted_model([0] * 4 + [tiny.PIECES.index("7"), tiny.EOS])
    model.save_pretrained("judge")
    assert scores("solution", "72", judge_model="judge")[0].components["coherence"] == 0.7


def test_diversity_on_sentence_transformers():
    tiny.classifier("embedder", "bert", template=None)
    options = {"embedding_model": "embedder", "component_weights": "diversity=0.3"}
    same = [score.components["diversity"] for score in scores("solution", "72", "72", **options)]
    assert same == pytest.approx([-math.sqrt(0.2)] * 2, abs=1e-4)
    assert (
        scores("solution", "72", "so, \\boxed{72}", **options)[0].components["diversity"]
        > same[0] + 0.01
    )
