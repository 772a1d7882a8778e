"""The `groupwise` command: arguments in, text out."""

SUMMARIES = {
    "train": "Train a model, and say whether it improved.",
    "check": "Try a recipe for one step: the prompt, rewards, memory and time.",
    "eval": "Measure a model or a run on held-out problems.",
    "generate": "Answer a prompt or a file of them, with a run's own system prompt and template.",
    "chat": "Hold a conversation with a model or a run.",
    "serve": "Serve a model or a run through OpenAI's and Anthropic's APIs.",
    "score": "Apply rewards to a file of completions, without a model.",
    "samples": "Show what a run's model wrote, filtered and sorted.",
    "report": "Write a page on a run, or one that compares several.",
    "export": "Write a run's model for other programs, and check it against the run.",
    "merge": "Average models or adapters of one architecture into a new model.",
    "data": "Show, prepare, filter, split, merge or convert rows.",
}
"""Each command's summary. They stand here so that `groupwise --help` need import no command."""
