"""An endpoint's settings, and its key, which is read from the environment and kept out of all text."""

import os
import re
from typing import Literal
from urllib.parse import urlsplit

from pydantic import JsonValue, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from immo.config.base import MayChange, Settings
from immo.utils.errors import UserError

_NOT_A_NAME = "Give the name of the key's variable in capitals, such as OPENAI_API_KEY, not the key."
# Servers that check no key are given words such as "EMPTY", which a reply may rightly contain.
_SHORTEST_SECRET = 8


def _is_variable_name(name: str) -> bool:
    # Capitals only, because many keys (hf_..., gsk_...) are themselves valid identifiers.
    return name.isidentifier() and name.isupper()


class EndpointSettings(Settings):
    url: str
    """The base URL of an OpenAI-compatible server, such as http://127.0.0.1:8000/v1."""
    key_env: MayChange[str | None] = None
    """The environment variable that holds the key. The key itself is never a setting."""
    dialect: Literal["openai", "vllm", "ollama"] = "openai"
    """With vllm, the server continues a started reply and keeps to the choices, as a local member does.
    Ollama is recognised by its first reply. ollama saves that request."""
    extra_body: dict[str, JsonValue] = {}  # noqa: RUF012
    """Fields to add to every request, or to replace in it. A null removes that field."""
    concurrency: MayChange[PositiveInt] = 8
    """The most requests under way at once."""
    timeout: MayChange[PositiveFloat] = 120
    """Seconds that one request may take."""
    retries: MayChange[NonNegativeInt] = 4
    """Further tries after a time-out, a lost connection, a 429, a 5xx or an unreadable response."""
    max_wait: MayChange[PositiveFloat] = 60
    """The longest pause before a retry, in seconds. A longer Retry-After stops the run."""
    call_budget: MayChange[PositiveInt | None] = None
    """Stop the run rather than send more requests than this, retries included."""
    token_budget: MayChange[PositiveInt | None] = None
    """Stop the run once prompts and replies have used this many tokens."""

    @field_validator("url")
    @classmethod
    def _is_a_plain_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("The URL is stored in run folders, so it takes no login or query. Use key_env.")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("Write the URL in full, such as http://127.0.0.1:8000/v1.")
        return re.sub(r"(/chat/completions|/)+$", "", url)

    @field_validator("key_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not _is_variable_name(name):
            raise ValueError(_NOT_A_NAME)
        return name


def read_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    if not _is_variable_name(variable):
        raise UserError(_NOT_A_NAME)
    key = os.environ.get(variable, "").strip()
    if not key:
        raise UserError(f"The environment variable {variable} is not set. Run: export {variable}=YOUR_KEY")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The key in {variable} holds a line break or a non-ASCII character. Copy it again.")
    return key


def without_key(text: str, key: str | None) -> str:
    return text.replace(key, "[key]") if key and len(key) >= _SHORTEST_SECRET else text
