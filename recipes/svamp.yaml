# SVAMP's word problems with a 360M model, on a CPU. docs/benchmarks/learning.md has the result.
#
#     groupwise train svamp --data path/to/svamp    # a folder with train.jsonl and test.jsonl

model: HuggingFaceTB/SmolLM2-360M-Instruct
output: runs/svamp

# Worked examples without the chat template get a one-line answer from the first step on. They
# are computed once for a whole step, so they cost next to nothing.
prompt_format: raw
prompt_template: |-
  Problem: A shelf holds 14 red books, 9 blue books and 3 lamps. How many books are on it?
  Calculation: 14 + 9 = 23

  Problem: Ana shares 48 beads equally among 6 bags. How many beads are in each bag?
  Calculation: 48 / 6 = 8

  Problem: A farm had 52 hens. It sold 17 and then 5 more. How many hens are left?
  Calculation: 52 - 17 - 5 = 30

  Problem: A ferry makes 7 trips with 12 cars on each. How many cars does it carry?
  Calculation: 7 * 12 = 84

  Problem: Omar swam 15 laps on Monday and 26 on Friday. How many more did he swim on Friday?
  Calculation: 26 - 15 = 11

  Problem: {prompt}
  Calculation:
stop: ["\n"]

# Accuracy alone: a bonus for finishing would be learned first.
rewards: [accuracy]

epochs: 1
prompts_per_step: 16
group_size: 8
max_completion_length: 24

learning_rate: 2e-4
warmup_steps: 2

# Only before and after, so that the test problems choose nothing.
eval_size: null
eval_every: 0
