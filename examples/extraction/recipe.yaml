# Turn an order into JSON.
#
#     python examples/extraction/make_data.py
#     groupwise train examples/extraction/recipe.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/extraction
output: runs/extraction

system_prompt: >-
  You turn an order into JSON with the keys name, city, item and quantity. For "Bo in Rome wants 4
  hats." you reply {"name": "Bo", "city": "Rome", "item": "hats", "quantity": 4}
prompt_template: 'Order: "{prompt}" Reply with only the JSON.'
rewards: [json_match]  # Pays by the field. Accuracy counts only replies with every field right.

steps: 16
prompts_per_step: 4
max_completion_length: 48
eval_max_completion_length: 96
temperature: 0.8
learning_rate: 4e-4
schedule: linear
