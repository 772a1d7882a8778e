"""Tasks: prompts and graders that are written together, as a class."""
