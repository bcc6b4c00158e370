"""A frozen member behind an OpenAI-compatible server."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import openai
from anyio.from_thread import start_blocking_portal
from pydantic import ValidationError

from immo.agents.endpoint.chat import Completion, data_url, estimate_tokens, read_reply, request_body, shorten
from immo.agents.endpoint.faults import (
    BudgetSpent,
    EndpointError,
    Overflow,
    Transient,
    Unreachable,
    fault_for,
    quote,
)
from immo.agents.endpoint.keys import read_key, without_key
from immo.config.members import MemberSettings
from immo.core.episode import Call, ImageRef, Reply
from immo.core.tool_calls import as_plain
from immo.utils.errors import UserError

_FIRST_WAIT = 0.5
_MOST_TRIMS = 16
_FAILURES_THAT_MEAN_AN_OUTAGE = 8
_SENT_HEADERS = {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}


class EndpointAgent:
    def __init__(self, member: MemberSettings) -> None:
        if not (member.endpoint and member.model):
            raise ValueError(f"{member.label} has no endpoint")
        self._model, self._endpoint, self._max_new_tokens = (
            member.model,
            member.endpoint,
            member.max_new_tokens,
        )
        self._plain_tools = member.tool_format == "plain"
        self._key = read_key(member.endpoint.key_env)
        self.calls_sent = 0
        self.tokens_used = 0
        self._has_answered = False
        self._failures_in_a_row = 0
        self._paused_until = 0.0

    def respond(self, calls: Sequence[Call]) -> list[Reply | Exception]:
        self._check_budget(len(calls))  # A batch that cannot be finished is not paid for.
        # A loop in a thread of its own works under a notebook's loop too, and Ctrl-C cancels its requests.
        with start_blocking_portal() as portal:
            return portal.call(
                self._respond, [as_plain(call) if self._plain_tools else call for call in calls]
            )

    async def _respond(self, calls: Sequence[Call]) -> list[Reply | Exception]:
        results: dict[int, Reply | Exception] = {}
        unsent = enumerate(calls)
        encode = cache(data_url)

        async def work(client: openai.AsyncOpenAI) -> None:
            for index, call in unsent:
                results[index] = await self._result(client, call, encode)

        async with self._client() as client:
            workers = [asyncio.create_task(work(client)) for _ in calls[: self._endpoint.concurrency]]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
        return [results[index] for index in range(len(calls))]

    def _client(self) -> openai.AsyncOpenAI:
        transport = openai.DefaultAsyncHttpxClient(
            follow_redirects=False, event_hooks={"request": [self._set_headers]}
        )
        return openai.AsyncOpenAI(
            base_url=self._endpoint.url, api_key="unused", max_retries=0, timeout=None, http_client=transport
        )

    async def _set_headers(self, request: Any) -> None:
        """The client adds keys, ids and custom headers from OPENAI_* variables, whatever the address."""
        for name in set(request.headers) - _SENT_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    async def _result(
        self, client: openai.AsyncOpenAI, call: Call, encode: Callable[[ImageRef], str]
    ) -> Reply | Exception:
        try:
            urls = {image: await asyncio.to_thread(encode, image) for image in call.images}
        except Exception as error:
            return error
        try:
            return await self._reply(client, call, urls)
        except EndpointError as error:
            return error

    async def _reply(self, client: openai.AsyncOpenAI, call: Call, urls: Mapping[ImageRef, str]) -> Reply:
        asked, trims, was_empty = call, 0, False
        while True:
            body = request_body(asked, self._model, self._endpoint, self._max_new_tokens, urls)
            try:
                completion = await self._complete(client, body)
            except Overflow:
                shorter = shorten(asked)
                if shorter is None or trims == _MOST_TRIMS:
                    raise
                asked, trims = shorter, trims + 1
                continue
            reply = read_reply(call, completion)
            self.tokens_used += reply.prompt_tokens + reply.reply_tokens or estimate_tokens(
                "".join(message.text for message in asked.messages) + completion.reasoning + completion.text
            )
            if completion.refusal:
                raise EndpointError(f"{self._model} refused: {quote(completion.refusal)}")
            if reply.cut_off and not reply.text:
                raise EndpointError(
                    f"{self._model} ran out of tokens before it replied. Raise max_new_tokens."
                )
            if reply.text or was_empty:
                return replace(reply, prompt_trimmed=trims > 0)
            # Once more, without the stop strings: the server may have stopped at a leading line break.
            asked, was_empty = replace(asked, stop=(), seed=call.seed + 1), True

    async def _complete(self, client: openai.AsyncOpenAI, body: dict[str, Any]) -> Completion:
        retries = 0
        while True:
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                completion = await self._send(client, body)
            except Transient as fault:
                if fault.wait is not None:  # Retry-After holds for every request to this server.
                    self._paused_until = max(self._paused_until, time.monotonic() + fault.wait)
                if retries == self._endpoint.retries:
                    raise self._giving_up(fault) from None
                backoff = min(_FIRST_WAIT * 2 ** min(retries, 16), self._endpoint.max_wait)
                await asyncio.sleep(backoff * random.SystemRandom().uniform(0.5, 1))
                retries += 1
            else:
                self._has_answered, self._failures_in_a_row = True, 0
                return completion

    async def _send(self, client: openai.AsyncOpenAI, body: dict[str, Any]) -> Completion:
        self._check_budget(1)
        self.calls_sent += 1
        url, seconds = self._endpoint.url, self._endpoint.timeout
        # The client's exceptions hold the request, and so the key. None is kept as a cause.
        try:
            async with asyncio.timeout(seconds):
                text = without_key(await client.post("/chat/completions", body=body, cast_to=str), self._key)
            return Completion.model_validate_json(text)
        except openai.APIStatusError as error:
            response, text = error.response, without_key(error.response.text, self._key)
            fault = fault_for(response.status_code, response.headers, text, self._endpoint)
        except TimeoutError:
            fault = Transient(f"{url} gave no reply within {seconds:g} s (endpoint.timeout)")
        except openai.APIConnectionError as error:
            fault = Unreachable(without_key(f"Cannot reach {url}: {error.__cause__ or error}", self._key))
        except ValidationError:
            fault = Transient(f"{url} sent no chat completion, but: {quote(text)}")
        raise fault

    def _giving_up(self, fault: Transient) -> Exception:
        """A server that is down stops the run, which would otherwise score every problem as wrong."""
        self._failures_in_a_row += 1
        message = f"{fault} (tried {self._endpoint.retries + 1} times)."
        never_reached = isinstance(fault, Unreachable) and not self._has_answered
        if never_reached or self._failures_in_a_row >= _FAILURES_THAT_MEAN_AN_OUTAGE:
            return UserError(f"{message}\nCheck endpoint.url and the server, then run the command again.")
        return EndpointError(message)

    def _check_budget(self, more_calls: int) -> None:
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
