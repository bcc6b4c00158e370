"""Problems from a list of messages, as LLaVA, ShareGPT, OpenAI, TRL and verl store them."""

import json
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Any, NamedTuple, cast

from immo.core.episode import ToolSchema
from immo.data.arrow import without_nulls
from immo.data.example import RecordedCall
from immo.data.faults import BadRow, quoted
from immo.data.layouts.cells import listed, text_of
from immo.data.layouts.marks import PLACEHOLDER
from immo.utils.files import Record

_ROLES = {
    **{role: role for role in ("user", "assistant", "system", "tool")},
    **{"human": "user", "gpt": "assistant", "developer": "system", "function_call": "call"},
    **{"tool_call": "call", "observation": "tool", "function": "tool", "tool_response": "tool"},
}


class _Turn(NamedTuple):
    """`id` pairs a call with its result. `learn` is false where the file gives the turn no loss."""

    role: str
    text: str
    learn: bool = True
    id: str | None = None
    call: RecordedCall | None = None
    images: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return self.text if self.role == "system" else f"{self.role.capitalize()}: {self.text}"


def is_conversation(cell: Any) -> bool:
    return isinstance(cell, list) and any(isinstance(m, dict) and ("role" in m or "from" in m) for m in cell)


def has_reply(cell: Any) -> bool:
    return is_conversation(cell) and _ROLES.get(_speaker(cell[-1])) == "assistant"


def exchanges(fields: Record, cells: Record) -> list[Record]:
    """A problem for each question of the user. Fields whose question is plain text pass through.

    An answer column answers the last question. Without one, each is answered by the last reply to it.
    """
    if not is_conversation(fields.get("question")):
        return [fields]
    turns = [turn for message in fields["question"] for turn in _turns(message)]
    if not (starts := [at for at, turn in enumerate(turns) if turn.role == "user"]):
        raise BadRow("no message is from the user")
    context = [text_of(fields.get("hint"), "hint"), text_of(cells.get("system"), "system message")]
    whole = fields | {
        "pictures": [image for turn in turns for image in turn.images],
        "placeholders": sum(str(each).count(PLACEHOLDER) for each in (*context, *turns[: starts[-1] + 1])),
        "family": turns[starts[0]].text,
    }
    keyed, problems = fields.get("answer") not in (None, "", []), []
    for number, (start, end) in enumerate(pairwise([*starts[-1 if keyed else 0 :], len(turns)]), 1):
        steps, last = turns[start + 1 : end], turns[end - 1]
        reply, calls = last.text if last.role == "assistant" and last.learn else None, _calls(steps)
        # A question is only context if nothing that follows it gets loss, unless it is the last turn.
        if not (keyed or calls) and reply is None and (not last.learn or end < len(turns)):
            continue
        untaught = [] if calls else [turn for turn in steps if turn.role in ("call", "tool") and reply]
        problem = {
            "question": turns[start].text,
            "hint": "\n".join(filter(None, map(str, [*context, *turns[:start], *untaught]))),
            "answer": fields["answer"] if keyed else reply,
            "turn": "" if keyed or len(starts) == 1 else f"#{number}",
            "calls": calls,
            "tools": _tools(cells.get("tools"), calls) if calls else (),
        }
        problems.append(whole | problem)
    return problems


def _speaker(message: Any) -> str:
    return str(_first(message, "role", "from")).strip().lower() if isinstance(message, dict) else ""


def _first(record: Record, *keys: str) -> Any:
    return next((record[key] for key in keys if record.get(key) not in (None, "", [])), None)


def _turns(message: Any) -> Iterator[_Turn]:
    """A message's words, and then each call that it makes."""
    if (role := _ROLES.get(_speaker(message))) is None:
        raise BadRow(f"a message's role is {quoted(_speaker(message))}, not one of {', '.join(_ROLES)}")
    learn = role not in ("assistant", "call") or 0 not in (message.get("loss"), message.get("weight"))
    content, made = _first(message, "content", "value"), _first(message, "tool_calls", "function_call")
    if role == "call":
        content, made = None, content
    parts = [item if isinstance(item, dict) else {"type": "text", "text": item} for item in listed(content)]
    if role == "tool" and isinstance(content, dict | list) and not all("text" in part for part in parts):
        parts = [{"text": json.dumps(without_nulls(content), ensure_ascii=False)}]
    if content is not None or not made:
        # An image's part gets LLaVA's placeholder, so that both forms are checked alike.
        texts = [
            PLACEHOLDER if _is_image(p) else text_of(_first(p, "text", "value"), "message") for p in parts
        ]
        images = tuple(_first(p, "image", "image_url", "path", "url", "value") for p in parts if _is_image(p))
        yield _Turn(role, "\n".join(filter(None, texts)), learn, message.get("tool_call_id"), images=images)
    for entry in listed(_parsed(made or [])):
        function = entry.get("function") or entry
        call = RecordedCall(function["name"], dict(_parsed(function.get("arguments") or {})))
        yield _Turn("call", call.text, learn, entry.get("id"), call)


def _is_image(part: Record) -> bool:
    if "image" not in (kind := str(part.get("type") or "text")) and not kind.endswith("text"):
        raise BadRow(f"a message has a part of the type {quoted(kind)}, which no model would be given")
    return "image" in kind


def _calls(steps: list[_Turn]) -> tuple[RecordedCall, ...]:
    """Each call with its result, by id or else in order. None, unless all get loss and have a result.

    A conversation may end in calls, which then need none.
    """
    results, made, calls = [t for t in steps if t.role == "tool"], [t for t in steps if t.call], []
    results += [_Turn("tool", "") for _ in takewhile(lambda turn: turn.call, reversed(steps))]
    for turn in made if len(made) == len(results) and all(turn.learn for turn in made) else ():
        results.remove(result := next((each for each in results if each.id == turn.id), results[0]))
        calls.append(cast(RecordedCall, turn.call)._replace(result=result.text))
    return tuple(calls)


def _tools(cell: Any, calls: tuple[RecordedCall, ...]) -> tuple[ToolSchema, ...]:
    """Those that the row describes. Any other that is called is described by its arguments alone."""
    described: list[Any] = [
        tool.get("function") or tool for tool in map(_parsed, listed(_parsed(cell or [])))
    ]
    bare: list[Any] = [
        {"name": c.name, "parameters": {"properties": {name: {} for name in c.arguments}}} for c in calls
    ]
    tools: dict[str, ToolSchema] = {}
    for tool in described + bare:
        parameters = {"type": "object", "properties": {}} | _parsed(tool.get("parameters") or {})
        tools.setdefault(tool["name"], ToolSchema(tool["name"], tool.get("description") or "", parameters))
    return tuple(tools.values())


def _parsed(value: Any) -> Any:
    """JSON may be stored as text."""
    return json.loads(value) if isinstance(value, str) else without_nulls(value)
