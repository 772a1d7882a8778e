# Python that prints the answer. docs/tasks.md has the rows and the marking.
#
# NOT YET RUN AT THIS SIZE. These are recommendations for one GPU, not measurements.
#
#     groupwise train programming --data FOLDER

model: Qwen/Qwen2.5-1.5B-Instruct
output: runs/programming
rewards: [programming]

# Scaled by its own spread, a group of wrong answers would push as hard for brevity alone.
advantage_scaling: none

steps: 300
prompts_per_step: 16
max_completion_length: 768

lora_rank: 32
learning_rate: 2e-5
warmup_steps: 10
schedule: cosine
