"""Requests to one member's server: its key, retries and budgets."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

import openai
from pydantic import ValidationError

from immo.agents.endpoint.faults import (
    BudgetSpent,
    EndpointError,
    Transient,
    Unreachable,
    fault_for,
    outage,
    quote,
)
from immo.config.endpoint import EndpointSettings, read_key, without_key

T = TypeVar("T")

_FIRST_WAIT = 0.5
_SENT_HEADERS = {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}


class Connection:
    def __init__(self, model: str, endpoint: EndpointSettings) -> None:
        self._model, self._endpoint = model, endpoint
        self._key = read_key(endpoint.key_env)
        self.calls_sent = 0
        self.tokens_used = 0
        self._has_answered = False
        self._paused_until = 0.0

    def client(self) -> openai.AsyncOpenAI:
        """For the running event loop."""
        transport = openai.DefaultAsyncHttpxClient(
            follow_redirects=False, event_hooks={"request": [self._set_headers]}
        )
        return openai.AsyncOpenAI(
            base_url=self._endpoint.url,
            api_key="unused",
            max_retries=0,
            timeout=None,
            http_client=transport,
        )

    async def _set_headers(self, request: Any) -> None:
        """The client adds keys, ids and custom headers from OPENAI_* variables, whatever the address."""
        for name in set(request.headers) - _SENT_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    async def post(
        self, client: openai.AsyncOpenAI, path: str, body: dict[str, Any], read: Callable[[str], T]
    ) -> T:
        """What `read` makes of the response. One that it finds invalid is a passing fault."""
        retries = 0
        while True:
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                result = await self._send(client, path, body, read)
            except Transient as fault:
                if fault.wait is not None:  # Retry-After holds for every request to this server.
                    self._paused_until = max(self._paused_until, time.monotonic() + fault.wait)
                if retries == self._endpoint.retries:
                    cause = f"{fault} (tried {retries + 1} times)."
                    never_reached = isinstance(fault, Unreachable) and not self._has_answered
                    raise (outage if never_reached else EndpointError)(cause) from fault
                backoff = min(_FIRST_WAIT * 2 ** min(retries, 16), self._endpoint.max_wait)
                await asyncio.sleep(backoff * random.SystemRandom().uniform(0.5, 1))
                retries += 1
            else:
                self._has_answered = True
                return result

    async def _send(
        self, client: openai.AsyncOpenAI, path: str, body: dict[str, Any], read: Callable[[str], T]
    ) -> T:
        self.check_budget(1)
        self.calls_sent += 1
        url, seconds = self._endpoint.url, self._endpoint.timeout
        # The client's exceptions hold the request, and so the key. None is kept as a cause.
        try:
            async with asyncio.timeout(seconds):
                text = without_key(await client.post(path, body=body, cast_to=str), self._key)
            return read(text)
        except openai.APIStatusError as error:
            response, text = error.response, without_key(error.response.text, self._key)
            fault = fault_for(response.status_code, response.headers, text, self._endpoint, path)
        except TimeoutError:
            fault = Transient(f"{url} gave no reply within {seconds:g} s (endpoint.timeout)")
        except openai.APIConnectionError as error:
            fault = Unreachable(without_key(f"Cannot reach {url}: {error.__cause__ or error}", self._key))
        except ValidationError:
            fault = Transient(f"{url} sent no chat completion, but: {quote(text)}")
        raise fault

    def check_budget(self, more_calls: int) -> None:
        calls, tokens = self._endpoint.call_budget, self._endpoint.token_budget
        if calls and self.calls_sent + more_calls > calls:
            raise BudgetSpent(
                f"Stopped: {self._model} has had {self.calls_sent} of its {calls} calls, and needs "
                f"{more_calls} more. Raise endpoint.call_budget, then run the command again."
            )
        if tokens and self.tokens_used >= tokens:
            raise BudgetSpent(
                f"Stopped: {self._model} has used {self.tokens_used} tokens of its {tokens}. "
                "Raise endpoint.token_budget, then run the command again."
            )
