"""A place in a society, as the society's function sees it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from immo.core.episode import Call, ImageRef, Message, Reply
from immo.core.tool_calls import ACT, RESULT, find_call
from immo.runtime.tool import Tool
from immo.utils.errors import UserError

_ACT_TOKENS = 256
_NOW_REPLY = "Now give your reply."


@dataclass(frozen=True, slots=True)
class ToolUse:
    """messages: the conversation with the calls and results. image: the last picture that a tool made."""

    messages: list[Message]
    image: ImageRef | None


class EpisodeContext(Protocol):
    """The episode that a role plays in."""

    def speak(self, call: Call) -> Awaitable[str]: ...
    def run_tool(self, call: Call, tools: Sequence[Tool]) -> Awaitable[Reply]: ...
    def may_call_tools(self) -> bool: ...

    def note(self, name: str, value: Any) -> None: ...

    def has_member(self, name: str) -> bool: ...

    def tokens_spent(self, role: str) -> int: ...


@dataclass(frozen=True, slots=True)
class Role:
    """Call it to get a reply. `path` is its name in the cast, such as `artists/3/leader`."""

    path: str
    _context: EpisodeContext
    _tools: tuple[Tool, ...] = ()

    def __call__(
        self,
        prompt: str | Sequence[Message],
        *,
        image: ImageRef | None = None,
        kind: str | None = None,
        choices: Sequence[str] = (),
        start: str = "",
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
        tools: Sequence[Callable[..., Any] | Tool] = (),
    ) -> Awaitable[str]:
        """Have whoever plays this role reply.

        prompt: one message from the user, or a whole conversation.
        image: shown with the prompt.
        kind: what the turn is for. Warm-up knows `caption`, `ask`, `observe`, `summary` and `answer`.
            Left out, it is `answer` with choices, `observe` with an image, and otherwise `say`.
        choices: a local model or vLLM replies with exactly one of them; others are only shown your prompt.
        start: the reply's first words. They belong to the prompt, and are not returned.
        stop: the reply ends just after the first of these.
        max_tokens: the longest reply. Default: the member's `max_new_tokens`.
        tools: typed functions with docstrings, which the member may call before it replies.
        """
        call = Call(
            messages=(Message("user", prompt),) if isinstance(prompt, str) else tuple(prompt),
            role=self.path,
            kind=kind or ("answer" if choices else "observe" if image else "say"),
            image=image,
            choices=tuple(choices),
            start=start,
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            max_tokens=max_tokens,
        )
        if tools:
            return asyncio.ensure_future(self.with_tools(tools)._reply_after_tools(call))
        return self._speak(call)

    def __truediv__(self, name: str | int) -> "Role":
        """A role beneath this one, such as `artists / 3 / "leader"`. It inherits this one's casting."""
        return Role(f"{self.path}/{name}", self._context)

    @property
    def tokens_spent(self) -> int:
        """Prompt and reply tokens so far in this episode, of this role and those beneath it."""
        return self._context.tokens_spent(self.path)

    def note(self, name: str, value: Any) -> None:
        """Keep a JSON value, such as a vote count, in the episode's `notes`."""
        self._context.note(name, value)

    def with_tools(self, tools: Sequence[Callable[..., Any] | Tool]) -> "Role":
        """This role, with the tools described in every prompt, so that a conversation stays append-only."""
        found = tuple(map(Tool.of, tools))
        if len({tool.schema.name for tool in found}) < len(found):
            raise UserError(f"Two tools of {self.path} have the same name. Rename or remove one.")
        return replace(self, _tools=found)

    def _speak(self, call: Call) -> Awaitable[str]:
        return self._context.speak(replace(call, tools=tuple(tool.schema for tool in self._tools)))

    async def use_tools(
        self,
        prompt: Sequence[Message],
        picture: ImageRef | None = None,
        *,
        sees: bool = False,
        max_tokens: int | None = None,
    ) -> ToolUse:
        """Let the member call the tools of `with_tools`, until it says something else or has no calls left.

        picture: what the tools are given.
        sees: the member is shown it too, or else the last picture that a tool made.
        max_tokens: the longest call.
        """
        messages, made = list(prompt), None
        while self._context.may_call_tools():
            shown = (made or picture) if sees else None
            reply = await self(messages, kind=ACT, image=shown, max_tokens=max_tokens or _ACT_TOKENS)
            call = find_call(reply, [tool.schema for tool in self._tools])
            messages.append(Message("assistant", reply[: call.end] if call else reply))
            if not call:
                break
            asked = Call((Message("user", reply),), role=self.path, kind=RESULT, image=picture)
            result = await self._context.run_tool(asked, self._tools)
            messages.append(Message("tool", result.text))
            made = result.image or made
        return ToolUse(messages, made)

    async def _reply_after_tools(self, call: Call) -> str:
        used = await self.use_tools(
            call.messages, call.image, sees=call.image is not None, max_tokens=call.max_tokens
        )
        last = used.messages[-1]
        if last.speaker == "assistant" and not (call.choices or call.start):
            return last.text[: call.end_of(last.text)].strip()
        cue = [Message("user", _NOW_REPLY)] if last.speaker != "user" else []
        image = call.image and (used.image or call.image)
        return await self._speak(replace(call, messages=(*used.messages, *cue), image=image))
