# 77 intents that the model has never heard of, taught by a supervised warm-up alone.
#
#     groupwise train banking77 --data FOLDER
#
# FOLDER has BANKING77's train.csv and test.csv (Casanueva et al. 2020, CC BY 4.0).

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/banking77
columns: {prompt: text, answer: category}
system_prompt: Name the intent of a bank's customer.
rewards: [exact_match]

steps: 0
sft_epochs: 1.5
sft_batch_size: 32
sft_learning_rate: 1.5e-3
sft_replay: 0  # This model is for one job, so it need not keep the rest.
save_every: 100

max_completion_length: 20
eval_max_completion_length: 20
eval_size: null
eval_every: 0
