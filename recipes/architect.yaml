# A plan for another model to code. docs/tasks.md has the rows and the marking.
#
# NOT YET RUN AT THIS SIZE. These are recommendations for one GPU, not measurements.
#
#     groupwise train architect --data FOLDER

model: Qwen/Qwen2.5-1.5B-Instruct
output: runs/architect
rewards: [architect]
auxiliary_model: Qwen/Qwen2.5-Coder-1.5B-Instruct  # With auxiliary_url, a server's name for it.

# Scaled by its own spread, a group of wrong answers would push as hard for brevity alone.
advantage_scaling: none

steps: 300
prompts_per_step: 16
max_completion_length: 768

lora_rank: 32
learning_rate: 2e-5
warmup_steps: 10
schedule: cosine
