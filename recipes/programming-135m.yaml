# The programming task on two CPU cores: a warm-up on GSM8K teaches the form, and RL then learns SVAMP.
#
#     groupwise data prepare gsm8k/train.jsonl --tasks programming --output shown.jsonl
#     groupwise train programming-135m --sft-data shown.jsonl --data SVAMP_FOLDER

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/programming-135m
rewards: [programming]

sft_steps: 40
sft_learning_rate: 1e-3
sft_replay: 0  # This model is for one job, so it need not keep the rest.

steps: 40
prompts_per_step: 8
max_completion_length: 80
temperature: 0.8
learning_rate: 2e-4
schedule: linear
advantage_scaling: none

eval_size: 200
eval_max_completion_length: 256
