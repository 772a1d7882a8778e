# The solution task on two CPU cores: a warm-up on GSM8K teaches the form, and RL then learns SVAMP.
#
#     python examples/terse_solutions.py gsm8k/train.jsonl shown.jsonl
#     groupwise train solution-135m --sft-data shown.jsonl --data SVAMP_FOLDER

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/solution-135m
rewards: [solution]
component_weights: {steps: 0}  # Most of SVAMP's problems take one step.

sft_steps: 30
sft_learning_rate: 1e-3
sft_replay: 0  # This model is for one job, so it need not keep the rest.

steps: 40
prompts_per_step: 8
max_completion_length: 88
temperature: 0.8
learning_rate: 2e-4
schedule: linear
advantage_scaling: none

eval_size: 200
eval_max_completion_length: 192
