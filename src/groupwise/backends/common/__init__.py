"""What is the same in every framework, in plain Python and NumPy."""
