"""An event loop that runs until every task is waiting. That moment, not a timer, closes a batch."""

import asyncio
import selectors
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class _IdleSelector(selectors.DefaultSelector):
    should_stop: Callable[[], bool]
    stop: Callable[[], None]

    def select(self, timeout: float | None = None) -> Any:
        # asyncio polls with a timeout of 0 for as long as any callback is ready to run.
        if timeout != 0 and self.should_stop():
            self.stop()
            timeout = 0
        return super().select(timeout)


def idle_stopping_loop(should_stop: Callable[[], bool]) -> asyncio.AbstractEventLoop:
    selector = _IdleSelector()
    loop = asyncio.SelectorEventLoop(selector)
    selector.should_stop, selector.stop = should_stop, loop.stop
    return loop


def run_until_idle(loop: asyncio.AbstractEventLoop) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # A notebook's loop owns this thread.
        with ThreadPoolExecutor(1) as helper:
            return helper.submit(loop.run_forever).result()
    loop.run_forever()
