from immo.settings import Settings


class EndpointSettings(Settings):
    url: str
    """The base URL of an OpenAI-compatible server, such as http://127.0.0.1:8000/v1."""
    key_env: str | None = None
    """The environment variable that holds the key. The key itself is never a setting."""
