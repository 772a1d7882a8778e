"""Scoring completions: the built-in rewards, users' functions, and their weighted sum."""
