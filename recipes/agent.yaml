# Two dependent tool calls, over a directory that is drawn afresh for each episode.
#
#     groupwise train agent

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/agent
environment: directory
metric: accuracy

# Two in three of these skip the first call, and are wrong. RL has to find that the others pay.
sft_data: generated:directory
sft_steps: 30
sft_batch_size: 4
sft_learning_rate: 2e-3
sft_replay: 0  # This model is for one job, so it need not keep the rest.

steps: 20
prompts_per_step: 8
group_size: 4
max_turns: 4
max_completion_length: 128
eval_max_completion_length: 128
learning_rate: 1e-4
schedule: linear

eval_size: 100
