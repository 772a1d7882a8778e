# Sums that the model cannot do in its head, with a calculator.
#
#     python examples/calculator/make_data.py
#     groupwise train examples/calculator/recipe.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct
data: reasoning-gym:chain_sum,min_digits=3,max_terms=4
output: runs/calculator
tools: [calculator]

sft_data: data/calculator.jsonl
sft_steps: 20
sft_batch_size: 4
sft_learning_rate: 2e-3
sft_replay: 0  # This model is for one job, so it need not keep the rest.

steps: 4
prompts_per_step: 4
group_size: 4
max_completion_length: 96
eval_max_completion_length: 96
learning_rate: 1e-4
eval_size: 100
