"""Questions and answers from a list of messages, as LLaVA, ShareGPT, TRL and verl store them."""

from typing import Any, NamedTuple

from immo.tasks.faults import BadRow, quoted
from immo.tasks.own.cells import text_of

_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}


class Exchange(NamedTuple):
    """`history` is the text of all the messages before the question."""

    history: str
    question: str
    reply: str = ""


def is_conversation(cell: Any) -> bool:
    return isinstance(cell, list) and any(isinstance(m, dict) and ("role" in m or "from" in m) for m in cell)


def read_exchanges(messages: list[Any]) -> list[Exchange]:
    """One for each message of the user."""
    exchanges: list[Exchange] = []
    history: list[str] = []
    previous = None
    for message in messages:
        name = (
            text_of(message.get("role") or message.get("from"), "role") if isinstance(message, dict) else ""
        )
        if (role := _ROLES.get(name.lower())) is None:
            raise BadRow(f"a message's role is {quoted(name)}, not one of {', '.join(_ROLES)}")
        text = "\n".join(filter(None, (text_of(part.get("text"), "message") for part in _parts(message))))
        if role == "user":
            exchanges.append(Exchange("\n".join(history), text))
        elif role == "assistant" and previous == "user":
            exchanges[-1] = exchanges[-1]._replace(reply=text)
        history.append(text if role == "system" else f"{role.capitalize()}: {text}")
        previous = role
    if not exchanges:
        raise BadRow("no message is from the user")
    return exchanges


def images_in_messages(messages: list[Any]) -> list[Any]:
    parts = (part for message in messages if isinstance(message, dict) for part in _parts(message))
    return [
        part.get("image") or part.get("image_url") or part.get("path") or part.get("url") for part in parts
    ]


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    """An image's part gets LLaVA's placeholder, so both forms are checked alike."""
    content = message.get("content") or message.get("value")
    items = content if isinstance(content, list) else [content]
    parts = [item if isinstance(item, dict) else {"text": item} for item in items]
    return [
        part | {"text": "<image>"} if part.get("type") in ("image", "image_url") else part for part in parts
    ]
