"""TRL's recipes and flags, and switches written as values."""

import pytest

from groupwise import UsageError
from groupwise.cli.train import _read_plan
from tests import ROOT


def options(*argv, names):
    config = _read_plan("train", [str(word) for word in argv]).config
    return [getattr(config, name) for name in names.split()]


@pytest.mark.parametrize("flag", [(), ("--config",)])
def test_a_recipe_gets_trls_defaults(flag):
    names = "data steps group_size prompts_per_step tuning learning_rate schedule rewards"
    found = options(*flag, ROOT / "tests/data/cases/trl-recipe.yaml", names=names)
    assert found == ["openai/gsm8k:main", 10, 4, 2, "full", 1e-6, "linear", ["accuracy"]]


@pytest.mark.parametrize("recipe", [(), ("quickstart",)])
def test_a_few_flags_keep_our_defaults(recipe):
    argv = (*recipe, "--num-generations", 4, "--max-steps", 1)
    assert options(*argv, names="group_size steps tuning prompts_per_step") == [4, 1, "lora", 8]


def test_a_whole_command_line():
    argv = (
        "--model_name_or_path M --do_eval --use_peft True "
        "--gradient_checkpointing True --lora_target_modules q_proj v_proj --bf16 "
        "--reward_funcs accuracy_reward my.rewards.brief --per_device_train_batch_size 4 "
        "--gradient_accumulation_steps 4 --loss_type dr_grpo --scale_rewards false"
    )
    names = "lora_targets lora_dropout rewards prompts_per_step epochs loss_normalization"
    rewards = ["accuracy", "my/rewards.py:brief"]
    assert options(*argv.split(), names=names) == [
        ["q_proj", "v_proj"],
        0.05,
        rewards,
        2,
        3,
        "constant",
    ]
    with pytest.raises(UsageError, match="--min_p cannot be"):
        options(*argv.split(), "--min_p", "0.1", names="")


def test_a_switch_takes_a_value_whatever_it_depends_on():
    argv = ("overlap_sampling=true", "sampler_urls=http://localhost:1", "--gradient-checkpointing")
    names = "overlap_sampling gradient_checkpointing"
    assert options(*argv, "gradient_checkpointing=null", names=names) == [True, None]
