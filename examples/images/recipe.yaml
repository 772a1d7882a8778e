# Read two fields from a picture of a form.
#
#     python examples/images/make_data.py
#     groupwise train examples/images/recipe.yaml

model: HuggingFaceTB/SmolVLM-256M-Instruct
data: data/images/train.jsonl
eval_data: data/images/test.jsonl
output: runs/images

max_image_size: 512  # One tile. By default SmolVLM enlarges an image, and makes 17 of it.
prompt_template: '{prompt} Reply with only JSON, such as {"to": "Rome", "crates": 4}.'
rewards: [json_match]

# Eight demonstrations show the form of a reply. The reward teaches the rest.
sft_steps: 2
sft_batch_size: 4

steps: 16
prompts_per_step: 6
max_completion_length: 24
eval_max_completion_length: 48
learning_rate: 3e-4
schedule: linear
eval_every: 0
