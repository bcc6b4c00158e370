"""Keys: read from a named environment variable, and kept out of all text."""

import os

from immo.config.endpoint import NOT_A_NAME, is_variable_name
from immo.utils.errors import UserError

# Servers that check no key are given words such as "EMPTY", which a reply may rightly contain.
_SHORTEST_SECRET = 8


def read_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    if not is_variable_name(variable):
        raise UserError(NOT_A_NAME)
    key = os.environ.get(variable, "").strip()
    if not key:
        raise UserError(f"The environment variable {variable} is not set. Run: export {variable}=YOUR_KEY")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The key in {variable} holds a line break or a non-ASCII character. Copy it again.")
    return key


def without_key(text: str, key: str | None) -> str:
    return text.replace(key, "[key]") if key and len(key) >= _SHORTEST_SECRET else text
