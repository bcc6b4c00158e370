"""Errors, files, seeding and processes."""
