"""Tool calls as text: reading them, and showing them to models with and without a tool syntax.

A conversation holds a call as the assistant's `name(arguments)`, and its result as a `tool` message.
"""

import ast
import difflib
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from immo.core.episode import Call, Message, ToolSchema

RESULT = "tool"
"""The kind of a tool's own turn."""
ERROR = "Error: "
MAX_ARGUMENT_CHARACTERS = 4000

_PLAIN_CALL = re.compile(r"^[ \t`]*(?P<name>[A-Za-z_]\w*)\((?P<rest>.*)$", re.MULTILINE)
_JSON_CALL = re.compile(r'\{\s*"name"\s*:')
_HOW_TO_CALL = "To call a tool, reply with only name(arguments). The tools:"


class ToolError(ValueError):
    """A mistake in a call. Its message goes back to the member."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str
    closed: bool = True
    end: int = field(default=0, compare=False)
    """Where the call ends in the reply. What follows is dropped: it is often a made-up result."""


def find_call(reply: str, tools: Sequence[ToolSchema]) -> ToolCall | None:
    """The first call: `{"name": ..., "arguments": ...}`, or a line that begins like a tool's name and `(`."""
    if start := _JSON_CALL.search(reply):
        with suppress(ValueError, RecursionError):
            found = json.JSONDecoder().raw_decode(reply, start.start())[0]
            if isinstance(arguments := found.get("arguments", found.get("parameters")), dict):
                return ToolCall(str(found["name"]), json.dumps(arguments, ensure_ascii=False), end=len(reply))
    names = [tool.name for tool in tools]
    for line in _PLAIN_CALL.finditer(reply):
        if line["rest"].startswith("{") or difflib.get_close_matches(line["name"].lower(), names, cutoff=0.6):
            arguments, bracket, after = line["rest"].rpartition(")")
            return ToolCall(line["name"], arguments if bracket else after, bool(bracket), line.end())
    return None


def read_arguments(call: ToolCall, tools: Sequence[ToolSchema]) -> dict[str, Any]:
    """From a JSON object, from literals as in a Python call, or, for a single parameter, from bare text."""
    schema = next((tool for tool in tools if tool.name == call.name), None)
    if schema is None:
        raise ToolError(f"there is no tool {call.name}. Use {' or '.join(tool.name for tool in tools)}.")
    if len(call.arguments) > MAX_ARGUMENT_CHARACTERS:
        raise ToolError(f"the arguments are over {MAX_ARGUMENT_CHARACTERS} characters.")
    if not call.closed:
        raise ToolError("the call has no closing bracket.")
    with suppress(ValueError, RecursionError):
        if isinstance(named := json.loads(call.arguments), dict):
            return named
    types = {name: field.get("type") for name, field in schema.parameters["properties"].items()}
    literals = _literals(call.arguments, list(types))
    quoted = literals and all(isinstance(value, str) for value in literals.values())
    if list(types.values()) == ["string"] and not quoted:
        return {name: call.arguments.strip().removeprefix(f"{name}=") for name in types}
    if literals is None:
        raise ToolError(f"the arguments cannot be read. Write {signature(schema)}.")
    return literals


def signature(tool: ToolSchema) -> str:
    return f"{tool.name}({', '.join(tool.parameters['properties'])})"


def as_plain(call: Call) -> Call:
    """For a model without a tool syntax: the system message lists the tools, and the user gives results."""
    if not call.tools:
        return call
    listed = "\n".join([_HOW_TO_CALL, *(f"{signature(tool)}: {tool.description}" for tool in call.tools)])
    opening = 1 if call.messages[0].speaker == "system" else 0
    messages: list[Message] = []
    for message in (*call.messages[:opening], Message("system", listed), *call.messages[opening:]):
        if message.speaker == "tool":
            message = _as_users(message)
        if messages and messages[-1].speaker == message.speaker:
            message = messages.pop().followed_by(message)
        messages.append(message)
    return replace(call, messages=tuple(messages), tools=())


def as_chat(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[dict[str, Any]]:
    """In the form that chat templates take. A call that cannot be read stays text, and so does its error.

    The content of a message with images is a list of parts, in which each image is its `ImageRef`.
    """
    chat: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if message.speaker == "tool":
            # Mistral's template wants an id of exactly nine letters and digits.
            id = f"call{index:05d}"
            if (
                chat
                and chat[-1]["role"] == "assistant"
                and not messages[index - 1].images
                and (entry := call_entry(chat[-1]["content"], tools, id))
            ):
                chat[-1:] = [entry, {"role": "tool", "tool_call_id": id, "content": _content(message)}]
                continue
            message = _as_users(message)
        chat.append({"role": message.speaker, "content": _content(message)})
    return chat


def call_entry(reply: str, tools: Sequence[ToolSchema], id: str = "call00000") -> dict[str, Any] | None:
    """The assistant's message that makes the reply's call, if it holds one that can be read."""
    with suppress(ToolError):
        if call := find_call(reply, tools):
            function = {"name": call.name, "arguments": read_arguments(call, tools)}
            made = {"id": id, "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [made]}
    return None


def as_functions(tools: Sequence[ToolSchema]) -> list[dict[str, Any]]:
    return [
        {
            "type": "function",
            "function": {"name": t.name, "description": t.description, "parameters": dict(t.parameters)},
        }
        for t in tools
    ]


def _as_users(result: Message) -> Message:
    text = result.text if result.text.startswith(ERROR) else f"Result: {result.text}"
    return replace(result, speaker="user", text=text)


def _content(message: Message) -> str | list[dict[str, Any]]:
    if not message.images:
        return message.text
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in message.parts
    ]


def _literals(text: str, parameters: Sequence[str]) -> dict[str, Any] | None:
    """The text is parsed, never run. A bare word is taken for text."""

    def value(node: ast.expr) -> Any:
        return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)

    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):
            call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            given = dict(zip(parameters[: len(call.args)], map(value, call.args), strict=True))
            given |= {str(keyword.arg): value(keyword.value) for keyword in call.keywords}
            # Chat templates write the arguments as JSON, which has no `...`, set or bytes.
            json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
            return given
    return None
