"""A place in a society, as the society's function sees it."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from immo.core.episode import Call, ImageRef, Message


class EpisodeContext(Protocol):
    """The episode that a role plays in."""

    def speak(self, call: Call) -> Awaitable[str]: ...

    def note(self, name: str, value: Any) -> None: ...

    def has_member(self, name: str) -> bool: ...

    def tokens_spent(self, role: str) -> int: ...


@dataclass(frozen=True, slots=True)
class Role:
    """Call it to get a reply. `path` is its name in the cast, such as `artists/3/leader`."""

    path: str
    _context: EpisodeContext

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
        return self._context.speak(call)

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
