"""Sampling with continuous batching over a KV cache."""
