"""Problems, calls, replies, turns and episodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Protocol

Choose = Literal["constrained", "likelihood", "free"]


@dataclass(frozen=True, slots=True)
class ImageRef:
    """An image that is read only when needed: a file's path, or any label with a `fetch` for its bytes."""

    source: str
    fetch: Callable[[], bytes] | None = field(default=None, compare=False, repr=False)

    def read(self) -> bytes:
        return self.fetch() if self.fetch else Path(self.source).read_bytes()


@dataclass(frozen=True, slots=True)
class Problem:
    """All that a society may know. It has no id, because some benchmarks' ids give the answer away.

    choices: empty for an open question. hint: context for the question. image: from `image_from`.
    """

    question: str
    choices: tuple[str, ...] = ()
    hint: str = ""
    image: ImageRef | None = None


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a prompt: who says it, and what."""

    speaker: Literal["system", "user", "assistant", "tool"]
    text: str


@dataclass(frozen=True, slots=True)
class ToolSchema:
    """What a member is told of a tool. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str
    parameters: Mapping[str, Any] = field(hash=False)


@dataclass(frozen=True, slots=True)
class Call:
    """One request to one member. `key` is stable within the episode, whatever else runs beside it.

    `keep` is the problem's question: text that a prompt may not lose when it is too long.
    `tools` are described in the prompt. Only a call of the kind `act` may use them.
    """

    messages: tuple[Message, ...]
    key: str = ""
    role: str = ""
    member: str = ""
    kind: str = "say"
    image: ImageRef | None = None
    choices: tuple[str, ...] = ()
    start: str = ""
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    temperature: float = 0.0
    choose: Choose = "constrained"
    seed: int = 0
    keep: str = ""
    tools: tuple[ToolSchema, ...] = ()

    def end_of(self, text: str) -> int | None:
        """Where a reply ends: just after the first stop string that follows some text."""
        begin = len(text) - len(text.lstrip())
        ends = [at + len(stop) for stop in self.stop if (at := text.find(stop, begin)) >= 0]
        return min(ends, default=None)


@dataclass(frozen=True, slots=True)
class Tokens:
    """What a local model really read and sampled. `allowed` lists each step's options, if restricted."""

    prompt_ids: tuple[int, ...]
    reply_ids: tuple[int, ...]
    logprobs: tuple[float, ...] = ()
    allowed: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    tokens: Tokens | None = None
    prompt_tokens: int = 0
    reply_tokens: int = 0
    confidence: float | None = None
    cut_off: bool = False
    prompt_trimmed: bool = False
    image: ImageRef | None = None
    """A picture that a tool made."""


@dataclass(frozen=True, slots=True)
class Turn:
    """A call and its reply. `replayed` is true if the reply came from a record, not from the member."""

    call: Call
    reply: Reply
    replayed: bool = False

    @property
    def member(self) -> str:
        return self.call.member

    @property
    def text(self) -> str:
        return self.reply.text


@dataclass(slots=True)
class Episode:
    """One run of a society on one problem. `answer` is None exactly when `error` says why.

    failed_on_reply: the society raised after a reply, and no member's agent, file or connection had failed.
    """

    id: str
    problem: Problem
    rollout: int = 0
    turns: list[Turn] = field(default_factory=list)
    answer: str | None = None
    error: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    failed_on_reply: bool = False

    @property
    def questions_asked(self) -> int:
        return sum(a.call.kind == "ask" and b.call.kind == "observe" for a, b in pairwise(self.turns))


class Agent(Protocol):
    """Whoever can speak for a member."""

    def respond(self, calls: Sequence[Call]) -> Sequence[Reply | Exception]:
        """One result per call. A returned exception fails that episode; a raised one stops the run."""
