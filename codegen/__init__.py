"""Triton kernels for scheduled reads, and their Inductor lowerings."""
