"""Carry out a plan on a live model, whose Python code stays as it is."""
