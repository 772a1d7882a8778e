"""Log-probabilities, gradients and the optimiser."""
