"""Plays each request's episode at its own pace. A device batches the calls that arrived while it was busy."""

import asyncio
import queue
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from immo.core.episode import Agent, Call, Episode, Turn
from immo.ensemble import Ensemble
from immo.runtime import Job, Society
from immo.runtime.devices import RemoteAgent, Results, device_of, respond_in_turn
from immo.runtime.loop import SocietyLoop
from immo.runtime.play import Play, Waiting
from immo.runtime.preparing import ImagePreparer
from immo.utils.background import in_thread
from immo.utils.errors import UserError
from immo.utils.terminal import say

Event = Turn | Episode | Exception

# Long enough for the episodes that one batch answered to make their next calls.
_SECONDS_TO_GATHER = 0.002
_SECONDS_TO_STOP = 2


@dataclass(eq=False)
class Ticket:
    """`tell` is called from the worker with each turn, then with the episode or with what stopped it."""

    job: Job
    tell: Callable[[Event], None]


class _DeviceThread:
    """Always the same thread for a device, since torch keeps thread pools and CUDA graphs by thread."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def submit(self, work: Callable[[], Results]) -> Future[Results]:
        future: Future[Results] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        self._work.put(run)
        return future

    def stop(self) -> None:
        self._work.put(None)
        self.thread.join(_SECONDS_TO_STOP)

    def _run(self) -> None:
        for run in iter(self._work.get, None):
            run()


class Worker:
    """Every private method runs in the thread of the societies' loop."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble = ensemble
        self._loop = SocietyLoop()
        self._images = ImagePreparer()
        self._plays: dict[Ticket, Play] = {}
        self._tickets: dict[Play, Ticket] = {}
        self._queued: list[Waiting] = []
        self._devices: dict[str, _DeviceThread] = defaultdict(_DeviceThread)
        self._busy: set[str] = set()
        self._is_loading = self._will_dispatch = False
        self._thread = threading.Thread(target=self._work, name="immo-worker", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._soon(self._loop.stop)
        self._thread.join(_SECONDS_TO_STOP)
        for device in list(self._devices.values()):
            device.stop()

    def submit(self, ticket: Ticket) -> None:
        self._soon(self._admit, ticket)

    def abandon(self, ticket: Ticket) -> None:
        self._soon(self._drop, ticket)

    def _soon(self, callback: Callable[..., object], *arguments: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments, context=Context())

    def _work(self) -> None:
        self._loop.run_forever()
        for ticket in list(self._plays):
            self._drop(ticket)
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        self._loop.run_until()
        self._loop.close()
        self._images.close()

    def _admit(self, ticket: Ticket) -> None:
        job = replace(ticket.job, on_turn=ticket.tell)
        play = Play(job, self._ensemble, self._loop, self._called, lambda play: ticket.tell(play.episode))
        self._plays[ticket], self._tickets[play] = play, ticket

    def _drop(self, ticket: Ticket) -> None:
        if play := self._plays.pop(ticket, None):
            del self._tickets[play]
            play.abandon()

    def _called(self, waiting: Waiting) -> None:
        self._queued.append(waiting)
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        if not self._will_dispatch:
            self._will_dispatch = True
            # In an empty context, so that its time is charged to no episode.
            self._loop.call_later(_SECONDS_TO_GATHER, self._dispatch, context=Context())

    def _dispatch(self) -> None:
        self._will_dispatch = False
        queued, self._queued = self._queued, []
        self._queued += [waiting for waiting in queued if not (waiting.reply.done() or self._start(waiting))]
        unloaded = [w.call.member for w in self._queued if w.call.member not in self._ensemble.agents]
        if self._is_loading or (unloaded and self._busy):  # Loading changes torch's global state.
            return
        if unloaded:
            self._load(unloaded[0])
            return
        for name in dict.fromkeys(waiting.call.member for waiting in self._queued):
            agent = self._ensemble[name]
            if not isinstance(agent, Society) and device_of(agent) not in self._busy:
                self._start_batch(agent, name)

    def _start(self, waiting: Waiting) -> bool:
        """Starts a call that needs no device, or the decoding that must come before it gets one."""
        member = self._ensemble.agents.get(waiting.call.member)
        if tool := waiting.tool:
            self._deliver_when_done(in_thread(lambda: [tool()]), [waiting])
        elif isinstance(member, Society):
            waiting.play.delegate(waiting, member)
        elif isinstance(member, RemoteAgent):
            self._deliver_when_done(future := member.submit([waiting.call]), [waiting])
            waiting.reply.add_done_callback(lambda _: future.cancel())
        elif decoding := self._images.start(member, waiting.call.images):
            decoding[0].add_done_callback(lambda _: self._soon(self._called, waiting))
        else:
            return False
        return True

    def _load(self, name: str) -> None:
        def loaded(future: Future[Any]) -> None:
            self._is_loading = False
            if isinstance(error := future.exception(), Exception):
                self._fail([waiting for waiting in self._queued if waiting.call.member == name], error)
            self._dispatch_soon()

        self._is_loading = True
        in_thread(lambda: self._ensemble[name]).add_done_callback(partial(self._soon, loaded))

    def _start_batch(self, agent: Agent, name: str) -> None:
        batch = [w for w in self._queued if w.call.member == name][: self._ensemble.config.eval.width]
        self._queued = [waiting for waiting in self._queued if waiting not in batch]
        self._busy.add(device := device_of(agent))
        future = self._devices[device].submit(partial(_isolating, agent, [w.call for w in batch]))
        self._deliver_when_done(future, batch, device)

    def _deliver_when_done(self, future: Future[Any], batch: Sequence[Waiting], device: str = "") -> None:
        def deliver(_: object) -> None:
            self._busy.discard(device)
            self._dispatch_soon()
            if future.cancelled():
                return
            try:
                for waiting, result in zip(batch, future.result(), strict=True):
                    waiting.play.deliver(waiting, result)
            except Exception as error:
                self._fail(batch, error)

        future.add_done_callback(partial(self._soon, deliver))

    def _fail(self, batch: Sequence[Waiting], error: Exception) -> None:
        """A member failed as a whole. Only the requests that were waiting for it are told."""
        say(f"Error: {error}" if isinstance(error, UserError) else "".join(traceback.format_exception(error)))
        for waiting in batch:
            if ticket := self._tickets.get(waiting.play):
                ticket.tell(error)
                self._drop(ticket)


def _isolating(agent: Agent, calls: Sequence[Call]) -> Results:
    """When a batch crashes its member, each call is tried alone, so that one request cannot fail others."""
    try:
        return respond_in_turn(agent, calls)
    except UserError:
        raise
    except Exception as error:
        if len(calls) == 1:
            say(traceback.format_exc())
            return [error]
    return [result for call in calls for result in _isolating(agent, [call])]
