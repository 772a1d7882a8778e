# Train the model inside a help desk that is written on the openai SDK.
#
#     python examples/agent/make_data.py
#     groupwise train examples/agent/recipe.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/agent
output: runs/help-desk

agent: examples/agent/agent.py:help_desk
rewards: [exact_match]

steps: 12
prompts_per_step: 8
group_size: 8
temperature: 1.0

learning_rate: 4e-4
schedule: linear
