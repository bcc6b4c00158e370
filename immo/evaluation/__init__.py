"""Resumable evaluation, statistics and exports."""
