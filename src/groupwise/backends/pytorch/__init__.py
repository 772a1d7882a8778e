"""The PyTorch back end: transformers' own model code, with attention that knows the group."""
