"""A society as one OpenAI-compatible vision chat model."""
