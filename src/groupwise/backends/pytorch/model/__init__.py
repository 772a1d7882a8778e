"""The loaded model, and the faster forwards that its modules are given."""
