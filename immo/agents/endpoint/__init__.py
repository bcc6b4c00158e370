"""Members behind an OpenAI-compatible server."""
