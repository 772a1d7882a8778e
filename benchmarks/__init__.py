"""Benchmarks of Groupwise beside TRL. Run them from the checkout: `python -m benchmarks.step`."""
