# The solution task on two CPU cores: a warm-up on GSM8K teaches the form, and RL then learns SVAMP.
#
#     groupwise data prepare gsm8k/train.jsonl --tasks solution --output shown.jsonl
#     groupwise train solution-135m --sft-data shown.jsonl --data SVAMP_FOLDER

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/solution-135m
rewards: [solution]

sft_steps: 40
sft_learning_rate: 1e-3

steps: 40
prompts_per_step: 8
max_completion_length: 128
temperature: 0.8
learning_rate: 2e-4
schedule: linear
advantage_scaling: none

eval_size: 200
eval_max_completion_length: 256
