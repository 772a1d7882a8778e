"""Find the final answer in a text, and decide whether two answers are the same."""
