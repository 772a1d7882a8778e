"""The loss and its gradients on one fixed batch, against TRL's own training step."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tests import tiny

PROMPTS = ["What is 2 + 2?", "Hi"]
COMPLETIONS = [
    [20 + 7 * i + j for j in range(n)] + [tiny.EOS] for i, n in enumerate([0, 5, 2, 7, 3, 1, 6, 4])
]
REWARDS = [1.0, 0.0, 0.25, 0.0, 0.5, 2.0, 0.5, -1.0]
NORMALIZATIONS = {"dapo": "token", "grpo": "sequence", "dr_grpo": "constant"}


def run_trl(model_folder, monkeypatch, updates, **settings):
    """TRL's loss, weights and gradients at each update on the fixed batch."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tokenizer, steps = tiny.tokenizer(), []

    def rollout(prompts, _):
        ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
        return {"prompt_ids": ids, "completion_ids": COMPLETIONS, "logprobs": None}

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
            steps.append(
                {name: (p.detach().clone(), p.grad.clone()) for name, p in trained.items()}
            )

    arguments = GRPOConfig(
        output_dir="trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        max_steps=updates,
        num_iterations=updates,
        max_grad_norm=0,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        temperature=0.7,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = GRPOTrainer(
        model_folder,
        lambda **_: REWARDS,
        arguments,
        Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in PROMPTS]),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        rollout_func=rollout,
        callbacks=[Record()],
    )
    tiny.disturb(trainer.model)
    trainer.train()
    return list(zip(trainer.state.log_history, steps, strict=False))


@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize(
    ("loss_type", "scaling"), [("dapo", "group"), ("grpo", "batch"), ("dr_grpo", "none")]
)
def test_loss_and_gradients_equal_trls(model_folder, monkeypatch, beta, loss_type, scaling):
    """The second update reuses the batch, so its ratios differ from 1 and some are clipped."""
    expected = run_trl(
        model_folder,
        monkeypatch,
        2,
        beta=beta,
        loss_type=loss_type,
        scale_rewards=scaling,
        epsilon_high=0.28,
    )
    trainer = tiny.trainer(
        tiny.model(initializer_range=0.3),
        beta=beta,
        loss_normalization=NORMALIZATIONS[loss_type],
        advantage_scaling=scaling,
        epsilon_high=0.28,
        temperature=0.7,
        max_grad_norm=0,
        learning_rate=3e-3,
    )
    policy = tiny.backend_of(trainer).policy

    def take_weights(step):
        for name, parameter in policy.trainable.items():
            parameter.data.copy_(step[name][0])

    take_weights(expected[0][1])
    groups = [
        tiny.as_sampled(policy.model, group.prompt_ids, COMPLETIONS[4 * i : 4 * i + 4], 0.7)
        for i, group in enumerate(trainer.generate(PROMPTS))
    ]
    for logged, step in expected:
        take_weights(step)
        metrics = trainer.update(groups, [REWARDS[:4], REWARDS[4:]])
        assert metrics["loss"] == pytest.approx(logged["loss"], abs=1e-5)
        assert metrics["grad_norm"] > 0.05
        for name, parameter in policy.trainable.items():
            torch.testing.assert_close(parameter.grad, step[name][1], atol=1e-5, rtol=1e-4)
    assert metrics["clipped"] > 0
    assert not beta or metrics["kl"] > 1e-3
