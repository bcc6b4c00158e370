"""The one thread that runs models. Requests that arrive during a step join the next one's batches."""

import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from immo.core.episode import Agent, Call, Episode, Reply, Turn
from immo.runtime import Job, Runtime, Society
from immo.runtime.scheduler import Members
from immo.utils.errors import UserError
from immo.utils.terminal import say

Event = Turn | Episode | Exception


@dataclass
class Ticket:
    """`tell` is called from the worker with each turn, then with the episode or with what stopped it."""

    job: Job
    tell: Callable[[Event], None]
    abandoned: bool = False

    def end_if_abandoned(self, _: Call) -> None:
        if self.abandoned:
            raise LookupError("the client has gone")


@dataclass(frozen=True)
class _Isolating:
    """When a batch crashes its member, each call is tried alone, so that one request cannot fail others."""

    agent: Agent

    def respond(self, calls: Sequence[Call]) -> Sequence[Reply | Exception]:
        try:
            return self.agent.respond(calls)
        except UserError:
            raise
        except Exception as error:
            if len(calls) == 1:
                say(traceback.format_exc())
                return [error]
        return [result for call in calls for result in self.respond([call])]


@dataclass(frozen=True)
class _IsolatingMembers:
    members: Members

    def __contains__(self, name: object) -> bool:
        return name in self.members

    def __getitem__(self, name: str) -> Agent | Society:
        member = self.members[name]
        return member if isinstance(member, Society) else _Isolating(member)


class Worker:
    def __init__(self, members: Members, width: int) -> None:
        self._members, self._width = _IsolatingMembers(members), width
        self._arrivals: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._under_way: dict[int, Ticket] = {}
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="immo-worker", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._arrivals.put(None)
        self._thread.join()

    def submit(self, ticket: Ticket) -> None:
        self._arrivals.put(ticket)

    def _work(self) -> None:
        while not self._stopping:
            try:
                with Runtime(self._members) as runtime:
                    while not self._stopping:
                        self._admit(runtime)
                        for episode in runtime.step():
                            self._under_way.pop(id(episode)).tell(episode)
            except Exception as error:
                # A member failed as a whole. Those under way are told, and later requests start afresh.
                say(f"Error: {error}" if isinstance(error, UserError) else traceback.format_exc())
                while self._under_way:
                    self._under_way.popitem()[1].tell(error)

    def _admit(self, runtime: Runtime) -> None:
        with suppress(queue.Empty):
            while runtime.live < self._width and (ticket := self._arrivals.get(block=not runtime.live)):
                if not ticket.abandoned:
                    job = replace(ticket.job, script=ticket.end_if_abandoned, on_turn=ticket.tell)
                    # Not by job id: that seeds sampling, so all requests share one.
                    self._under_way[id(runtime.submit(job))] = ticket
