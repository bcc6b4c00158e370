"""Tensors: loading, families, rendering, sampling, scoring and caches."""
