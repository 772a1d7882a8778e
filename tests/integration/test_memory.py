"""The plan that a run prints, against the peak that the kernel records for its process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.peak import Case, write_recipe

pytestmark = pytest.mark.slow

# From a small process, since a child starts with its parent's high-water mark.
MEASURE = "import sys; from benchmarks.peak import planned_and_peak as f; print(*f(sys.argv[1]))"


@pytest.fixture(scope="module")
def deep_model(model_folder, tmp_path_factory):
    """Narrow and deep, so that its activations are large and its arithmetic is not."""
    tokenizer, folder = AutoTokenizer.from_pretrained(model_folder), tmp_path_factory.mktemp("deep")
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=24, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def planned_and_peak(case, folder):
    command = [sys.executable, "-c", MEASURE, str(write_recipe(case, case.model, folder))]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return map(float, re.findall(r"[\d.]+", done.stdout))


def test_the_plan_covers_a_warm_up_that_is_larger_than_the_steps(deep_model, tmp_path):
    options = {"sft_steps": 2, "sft_batch_size": 1, "steps": 1}
    case = Case(deep_model, 1, 2, 5, 4, options, held_out=1, demonstrated_words=200)
    plan, peak = planned_and_peak(case, tmp_path)
    assert peak <= plan <= 1.3 * peak


def test_memory_limit_holds(deep_model, tmp_path):
    """The run needs about 0.66 GB, by its CPU and libraries, and with no limit it takes 0.97."""
    case = Case(deep_model, 2, 2, 300, 8, {"memory_limit": "0.75GB", "tuning": "full"})
    plan, peak = planned_and_peak(case, tmp_path)
    assert peak <= plan <= 0.75
