# Write SQL, graded by running it on the database in a sandbox.
#
#     python examples/sql/make_data.py
#     groupwise train examples/sql/recipe.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/sql
output: runs/sql

system_prompt: |-
  You write one SQLite query on the table customers(name, city, age, spent). For example:
  SELECT MIN(age) FROM customers WHERE city = 'Rome';
  SELECT COUNT(*) FROM customers WHERE spent > 50;
prompt_template: 'Question: "{prompt}" Reply with only the SQL query.'
rewards: [examples/sql/reward.py:same_rows]

steps: 20
prompts_per_step: 4
max_completion_length: 40
eval_max_completion_length: 96
temperature: 0.8
learning_rate: 4e-4
schedule: linear
