# A real model that gets measurably better in minutes, on a laptop's CPU.
#
#     groupwise train quickstart

model: HuggingFaceTB/SmolLM2-135M-Instruct
data: generated:word-problems
output: runs/quickstart

# The untrained model gets the same instruction, and 512 tokens to finish in.
prompt_template: "{prompt} Answer in one short sentence."
rewards: [accuracy]

steps: 28
prompts_per_step: 8
group_size: 8
max_completion_length: 24  # Enough for one calculation. Real problems need far more.
temperature: 0.8

learning_rate: 4e-4
schedule: linear

eval_size: 200
