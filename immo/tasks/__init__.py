"""Benchmarks, users' files, the answer parser and metrics. No torch."""
