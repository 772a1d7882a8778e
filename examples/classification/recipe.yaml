# Sort support tickets, and watch whether arithmetic is forgotten meanwhile.
#
#     python examples/classification/make_data.py
#     groupwise train examples/classification/recipe.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/classification
output: runs/classification

prompt_template: |-
  Label each ticket as billing, shipping, login or defect.

  Ticket: The screen flickers. Label: defect
  Ticket: I need a receipt. Label: billing
  Ticket: It says my email is unknown. Label: login
  Ticket: Has it left the depot? Label: shipping

  Reply with one word. Ticket: {prompt} Label:
rewards: [accuracy]

# Without a warm-up, RL settles on the one label that this model gives most often.
# By default it also replays the model's own replies, which keeps most of the arithmetic.
sft_steps: 12

steps: 10
max_completion_length: 8
eval_max_completion_length: 32
learning_rate: 1e-4
schedule: linear

eval_sets:
  arithmetic:
    data: generated:word-problems
    prompt_template: "{prompt} Answer in one short sentence."
    eval_max_completion_length: 96
