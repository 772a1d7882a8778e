"""Measuring a model on held-out problems, in a run and for `groupwise eval`."""
