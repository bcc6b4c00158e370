"""Which members can work at the same time."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol, runtime_checkable

from immo.core.episode import Agent, Call, Reply

Results = Sequence[Reply | Exception]

# For the whole process, since a tool may ask the members of the episode that called it.
_LOCKS: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)


@runtime_checkable
class RemoteAgent(Protocol):
    """An agent that needs no device here, and takes new calls while earlier ones are under way."""

    def submit(self, calls: Sequence[Call]) -> Future[list[Reply | Exception]]:
        """`respond`, without the wait. Cancelling the future stops the work."""


def device_of(agent: Agent) -> str:
    """Agents on one device take turns. That covers those that share a base, which is on one device."""
    return str(getattr(agent, "device", "cpu")).removesuffix(":0")


def respond_in_turn(agent: Agent, calls: Sequence[Call]) -> Results:
    with _LOCKS[device_of(agent)]:
        return agent.respond(calls)
