"""What the runtime is asked to play, and with whom."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from immo.config.episode import EpisodeSettings, ToolSettings
from immo.core.episode import Agent, Call, Choose, Problem, Reply, Turn
from immo.runtime.society import Society

Script = Callable[[Call], Reply | None]


class Members(Protocol):
    def __contains__(self, name: object, /) -> bool: ...

    def __getitem__(self, name: str, /) -> Agent | Society: ...


class ReplyCache(Protocol):
    def key(self, call: Call, /) -> str | None:
        """Calls with the same key have the same reply. None for a call that must always be answered."""

    def get(self, member: str, key: str, /) -> Reply | None: ...

    def add(self, member: str, key: str, reply: Reply, /) -> None: ...


@dataclass(frozen=True, slots=True)
class Job:
    """One episode to run.

    seed: with `id` and each call's key, fixes all sampling; `rollout` tells repeats apart.
    temperature: one for all members, or a function of the member's name. 0 is greedy.
    script: serves a call from a record, or returns None to have the member reply.
    amend: changes each call to a member before it is made.
    on_error: gets the exception that failed the episode, which itself keeps only the message.
    """

    society: Society
    problem: Problem
    id: str = "0"
    rollout: int = 0
    seed: int = 0
    temperature: float | Callable[[str], float] = 0.0
    choose: Choose = "constrained"
    script: Script | None = None
    on_error: Callable[[Exception], None] = lambda _: None
    on_turn: Callable[[Turn], None] | None = None
    tool_limits: ToolSettings = field(default_factory=ToolSettings)
    limits: EpisodeSettings = field(default_factory=EpisodeSettings)
    amend: Callable[[Call], Call] = lambda call: call
