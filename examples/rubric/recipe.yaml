# Answer complaints, marked by a judge on any OpenAI-compatible server.
#
#     python examples/rubric/make_data.py
#     llama-server --model judge.gguf --port 8080 &
#     groupwise train examples/rubric/recipe.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/rubric
output: runs/rubric

system_prompt: You answer a shop's customers in one or two sentences.
rewards: [judge]
rubric: examples/rubric/rubric.yaml
judge_url: http://localhost:8080/v1

steps: 8
prompts_per_step: 2
group_size: 4
max_completion_length: 48
eval_max_completion_length: 96
learning_rate: 4e-4
