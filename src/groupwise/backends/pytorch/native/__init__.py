"""Kernels in C for float32 on the CPU, where PyTorch has no operator that does the job at once.

They are compiled for the machine at start-up. Everything here has a PyTorch equivalent, which
runs on other devices and where there is no compiler.
"""
