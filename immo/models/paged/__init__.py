"""Decoding on a GPU: states in one preallocated pool, and steps of a few fixed shapes."""
