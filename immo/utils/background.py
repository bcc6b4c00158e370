"""Work in daemon threads, so that work which never ends cannot keep the process from exiting."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Literal, TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # Such as SystemExit, from a tool that wraps a command line.
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@cache
def background_loop(purpose: Literal["tools and rewards", "endpoints"]) -> asyncio.AbstractEventLoop:
    """It is never closed, since a client or semaphore stays bound to the loop that first used it.

    Endpoints have their own, because a tool or a reward may block its loop while it asks one.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # asyncio lets these out of a task.
                loop.run_forever()

    threading.Thread(target=run, name=purpose, daemon=True).start()
    return loop
