"""A frozen member behind an OpenAI-compatible server."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from typing import Any

import openai

from immo.agents.endpoint import ollama
from immo.agents.endpoint.chat import DISPENSABLE, ServerTraits, data_url, request_body, shorten
from immo.agents.endpoint.completion import Completion, estimate_tokens, read_reply
from immo.agents.endpoint.connection import Connection
from immo.agents.endpoint.faults import (
    EndpointError,
    Forbidden,
    OutOfTokens,
    Overflow,
    RefusedField,
    Transient,
    outage,
    quote,
    sees_no_images,
)
from immo.config.base import Tag
from immo.config.members import MemberSettings
from immo.core.episode import ACT, Call, ImageRef, Message, Reply
from immo.core.tool_calls import as_plain
from immo.runs.replies import ReplyStore
from immo.utils.background import background_loop
from immo.utils.errors import FailureStreaks, UserError
from immo.utils.terminal import say, warn

_MOST_FAILURES_IN_A_ROW = 8
_MOST_TRIMS = 16
_LIMITS = ("max_tokens", "max_completion_tokens")
_GREETING = Call((Message("user", "Say hello."),))
# Stored replies are found by a digest of this text, so it is spelt out and does not follow `Call`.
_ASKED = (
    "Call(messages=(), key={call.key!r}, role={call.role!r}, member={call.member!r}, kind={call.kind!r}, "
    "image=None, choices={call.choices!r}, start={call.start!r}, stop={call.stop!r}, "
    "max_tokens={call.max_tokens!r}, temperature={call.temperature!r}, choose={call.choose!r}, "
    "seed={call.seed!r}, keep={keep!r}, tools={call.tools!r})"
)


class EndpointAgent:
    def __init__(self, member: MemberSettings) -> None:
        if not (member.endpoint and member.model):
            raise ValueError(f"{member.label} has no endpoint")
        self._member, self._model, self._endpoint = member, member.model, member.endpoint
        self._plain_tools = member.tool_format == "plain"
        self._connection = Connection(member.model, member.endpoint)
        self._traits = ServerTraits(thinks=bool(member.thinking))
        self._own_limit = next((name for name in _LIMITS if member.endpoint.extra_body.get(name)), None)
        self._concurrency = asyncio.Semaphore(member.endpoint.concurrency)
        self._has_vision = False
        self._shows_tools: bool | None = None
        self._checking_tools = asyncio.Lock()
        self._failures = FailureStreaks[EndpointError](_MOST_FAILURES_IN_A_ROW)
        self._warnings: set[str] = set()
        self.reply_store: ReplyStore | None = None

    def respond(self, calls: Sequence[Call]) -> Sequence[Reply | Exception]:
        future = self.submit(calls)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, no more requests are sent.

    def submit(self, calls: Sequence[Call]) -> Future[Sequence[Reply | Exception]]:
        """`respond`, without the wait. Cancelling the future cancels its requests."""
        calls = [as_plain(call) if self._plain_tools else call for call in calls]
        return asyncio.run_coroutine_threadsafe(self._respond(calls), background_loop("endpoints"))

    async def _respond(self, calls: Sequence[Call]) -> Sequence[Reply | Exception]:
        if not self.reply_store:  # The replies of a batch that cannot be finished would be lost.
            self._connection.check_budget(len(calls))
        results: dict[int, Reply | Exception] = {}
        unsent = enumerate(calls)
        encode = cache(data_url)
        stops: list[UserError] = []

        async def work(client: openai.AsyncOpenAI) -> None:
            for index, call in unsent:
                try:
                    async with self._concurrency:
                        results[index] = await self._result(client, call, encode)
                except UserError as stop:
                    if not self.reply_store:
                        raise
                    stops.append(stop)  # The requests under way are paid for, so they may finish.
                if stops:
                    return

        async with self._connection.client() as client:
            workers = [asyncio.create_task(work(client)) for _ in calls[: self._endpoint.concurrency]]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
        if stops:
            raise stops[0]
        return [results[index] for index in range(len(calls))]

    async def _result(
        self, client: openai.AsyncOpenAI, call: Call, encode: Callable[[ImageRef], str]
    ) -> Reply | Exception:
        try:
            urls = {image: await asyncio.to_thread(encode, image) for image in call.images}
        except Exception as error:
            return error
        if (store := self.reply_store) and (earlier := store.found.get(request := self._digest(call, urls))):
            return earlier
        try:
            reply = await self._reply_unless_forbidden(client, call, urls)
        except EndpointError as error:
            if streak := self._failures.add(error):
                self._failures.clear()
                await self._stop_if_every_call_fails(client, streak)
            return error
        self._failures.clear()
        if store:
            store.add({request: reply})
        return reply

    def _digest(self, call: Call, urls: Mapping[ImageRef, str]) -> str:
        """Of all that decides the reply. An image counts by its content."""
        pacing = self._endpoint.tagged(Tag.MAY_CHANGE)
        member = self._member.model_dump(exclude={"endpoint": pacing}, exclude_defaults=True)
        speakers = [message.speaker for message in call.messages]
        parts = [[part if isinstance(part, str) else urls[part] for part in m.parts] for m in call.messages]
        asked = _ASKED.format(call=call, keep=next(iter(call.keep), ""))
        return hashlib.sha256(f"({member!r}, {asked}, {speakers!r}, {parts!r})".encode()).hexdigest()

    async def _stop_if_every_call_fails(
        self, client: openai.AsyncOpenAI, streak: list[EndpointError]
    ) -> None:
        """Refusals alone cannot tell: a resumed eval asks only the problems that failed before."""
        if all(isinstance(error.__cause__, Transient) for error in streak):
            raise outage(str(streak[0]))
        try:
            await self._reply(client, _GREETING, {})
        except EndpointError as error:
            raise UserError(
                f"Stopped: {len(streak)} calls in a row to {self._model} failed, and so "
                f"did a plain greeting: {error}\nCheck the member's settings and the server, then run the "
                "command again."
            ) from None

    async def _reply_unless_forbidden(
        self, client: openai.AsyncOpenAI, call: Call, urls: Mapping[ImageRef, str]
    ) -> Reply:
        """A 403 may be for the key or for this input alone. No wording is agreed, so a greeting tells."""
        try:
            return await self._reply(client, call, urls)
        except Forbidden as fault:
            await self._reply(client, _GREETING, {})
            raise EndpointError(f"{self._endpoint.url} refused this input (403): {fault.said}") from None

    async def _reply(self, client: openai.AsyncOpenAI, call: Call, urls: Mapping[ImageRef, str]) -> Reply:
        if urls and self._endpoint.dialect == "ollama":
            await self._require_vision(client)
        if self._shows_tools is False:
            call = as_plain(call)
        asked, trims, was_empty = call, 0, False
        while True:
            body, had_room_to_think = self._body(asked, urls), self._traits.thinks
            try:
                completion = await self._complete(client, body)
                reply = self._read(call, asked, completion)
                if self._turns_out_to_be_ollama(completion) or await self._drops_tools(
                    client, call, completion
                ):
                    return await self._reply(client, call, urls)
                self._require_room(reply, completion, body, had_room_to_think)
            except RefusedField as fault:
                self._leave_out(fault, body)
            except Overflow:
                shorter = shorten(asked, self._member, call.max_tokens or self._member.max_new_tokens)
                if shorter is None or trims == _MOST_TRIMS:
                    raise
                asked, trims = shorter, trims + 1
            except OutOfTokens:
                self._traits.thinks = True
                if self._body(asked, urls) == body:
                    raise self._out_of_tokens() from None
            else:
                if reply.text or was_empty:
                    self._require_content(reply, completion)
                    return replace(reply, prompt_trimmed=asked.messages != call.messages)
                # Once more, without the stop strings: the server may have stopped at a leading line break.
                asked, was_empty = replace(asked, stop=(), seed=call.seed + 1), True

    def _turns_out_to_be_ollama(self, completion: Completion) -> bool:
        """Its standard API cuts prompts and drops images without saying so. Its own is used from then on."""
        if completion.system_fingerprint != ollama.FINGERPRINT:
            return False
        self._endpoint = self._endpoint.model_copy(update={"dialect": "ollama"})
        return True

    async def _drops_tools(self, client: openai.AsyncOpenAI, call: Call, completion: Completion) -> bool:
        """Some servers drop the tools if a chat template has no place for them. Token counts show that."""
        if not call.tools or call.kind != ACT:
            return False
        async with self._checking_tools:
            if self._shows_tools is None and completion.message.tool_calls:
                self._shows_tools = True
            if self._shows_tools is None:
                bare = replace(_GREETING, kind=ACT, max_tokens=16)
                without = await self._prompt_tokens(client, bare)
                offered = await self._prompt_tokens(client, replace(bare, tools=call.tools))
                self._shows_tools = offered != without
                if not self._shows_tools:
                    say(f"The server seems to show {self._model} no tools, so its prompts now list them.")
        return not self._shows_tools

    async def _prompt_tokens(self, client: openai.AsyncOpenAI, call: Call) -> int:
        reply = read_reply(call, await self._complete(client, self._body(call, {})))
        self._connection.tokens_used += reply.prompt_tokens + reply.reply_tokens
        return reply.prompt_tokens

    def _body(self, call: Call, urls: Mapping[ImageRef, str]) -> dict[str, Any]:
        return request_body(call, self._member, self._endpoint, self._traits, urls)

    async def _complete(self, client: openai.AsyncOpenAI, body: dict[str, Any]) -> Completion:
        path = "/chat/completions"
        parse: Callable[[str], Completion] = Completion.model_validate_json
        if self._endpoint.dialect == "ollama":
            path, body, parse = (
                ollama.address(self._endpoint, "chat"),
                ollama.chat_request(body),
                ollama.read_completion,
            )

        def read(text: str) -> Completion:
            if (completion := parse(text)).is_broken_off:
                raise Transient(f"{self._endpoint.url} broke off its reply: {quote(text)}")
            return completion

        return await self._connection.post(client, path, body, read)

    def _read(self, call: Call, asked: Call, completion: Completion) -> Reply:
        reply = read_reply(call, completion)
        self._connection.tokens_used += reply.prompt_tokens + reply.reply_tokens or estimate_tokens(
            "".join(message.text for message in asked.messages) + completion.reasoning + completion.text
        )
        if completion.refusal:
            raise EndpointError(f"{self._model} refused: {quote(completion.refusal)}")
        return reply

    def _require_room(
        self, reply: Reply, completion: Completion, body: dict[str, Any], had_room_to_think: bool
    ) -> None:
        """A reply may be cut off at its own limit, but not because a thought or the prompt took its room."""
        if self._endpoint.dialect == "ollama" and ollama.filled_context(body, reply):
            raise Overflow(f"{self._model} filled its context. Raise options.num_ctx in endpoint.extra_body.")
        thought_tokens = completion.thought_tokens or estimate_tokens(reply.thought)
        self._traits.thinks |= thought_tokens > 0
        room = self._member.max_thought_tokens if had_room_to_think or self._own_limit else 0
        if reply.cut_off and (not reply.text or thought_tokens > room):
            raise OutOfTokens

    def _out_of_tokens(self) -> OutOfTokens:
        limit = (
            f"{self._own_limit} in endpoint.extra_body"
            if self._own_limit
            else "the member's max_thought_tokens"
        )
        return OutOfTokens(
            f"{self._model} ran out of tokens before it replied. Raise {limit}, or set `thinking: false`."
        )

    def _require_content(self, reply: Reply, completion: Completion) -> None:
        """An empty text is the model's own reply. No text at all, or a thought alone, is a fault."""
        if not reply.text and (completion.message.content is None or reply.thought):
            cause = f"{self._model} sent a reply with no content"
            self._warn(f"{cause}. Each such episode fails, and a resumed eval tries it again.")
            raise EndpointError(f"{cause} (finish_reason: {quote(completion.finish_reason) or 'none'}).")

    def _leave_out(self, fault: RefusedField, body: dict[str, Any]) -> None:
        """A field that the user has set is the user's to remove."""
        refused = (fault.words & body.keys() & DISPENSABLE.keys()) - self._endpoint.extra_body.keys()
        if not refused:
            raise fault
        self._traits.refused |= refused
        for name in sorted(refused):
            if loss := DISPENSABLE[name]:
                self._warn(f"{self._model} refuses `{name}`, so it is left out. {loss}")

    async def _require_vision(self, client: openai.AsyncOpenAI) -> None:
        if not self._has_vision:
            about = {"model": self._model}
            if not await self._connection.post(
                client, ollama.address(self._endpoint, "show"), about, ollama.has_vision
            ):
                raise sees_no_images(f"Ollama says that {self._model} has no vision.")
            self._has_vision = True

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            warn(text)
