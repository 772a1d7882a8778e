# GSM8K with a Qwen-class model, for one GPU of 16 GB or more, or a Mac with 24 GB or more.
#
# NOT YET RUN AT THIS SIZE. These are recommendations, not measurements.
#
#     groupwise train gsm8k

model: Qwen/Qwen2.5-1.5B-Instruct
data: openai/gsm8k:main
output: runs/gsm8k
system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.

# Accuracy alone. A bonus for format or for finishing is easier to earn, and gets learned first.
rewards: [accuracy]

steps: 300
prompts_per_step: 16
group_size: 8
max_completion_length: 512

lora_rank: 32
learning_rate: 2e-5
warmup_steps: 10
schedule: cosine

eval_size: 500
eval_every: 50
