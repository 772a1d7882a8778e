"""GRPO's mathematics as small pure functions, free of any tensor framework."""
