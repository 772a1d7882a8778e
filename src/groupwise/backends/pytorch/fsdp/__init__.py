"""PyTorch on several ranks, each with the whole model or with its share of it."""
