"""The one thread that runs models. Requests that arrive during a step join the next one's batches."""

import queue
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from immo.episode import Call, Episode, Turn
from immo.errors import UserError
from immo.runtime import Job, Runtime
from immo.runtime.scheduler import Members
from immo.terminal import say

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


class Worker:
    def __init__(self, members: Members, width: int) -> None:
        self._members, self._width = members, width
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
