"""The user's own agent: a program whose calls to a model's HTTP API are the episode."""
