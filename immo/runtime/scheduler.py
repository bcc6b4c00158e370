"""Many episodes at once, their calls gathered into one batch per member."""

import asyncio
import inspect
import itertools
import json
import random
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from immo.core.episode import Agent, Call, Choose, Episode, ImageRef, Message, Problem, Reply, Turn
from immo.core.tool_calls import ERROR, RESULT, as_plain, find_call
from immo.runtime.loop import idle_stopping_loop, run_until_idle
from immo.runtime.role import UnseenImages
from immo.runtime.society import Society
from immo.runtime.tool import Tool, ToolLimits, ToolRunner
from immo.utils.errors import UserError
from immo.utils.seeding import derive_seed

Script = Callable[[Call], Reply | None]
# Counted beside the roles' calls, under a name that no role can have.
_TOOL_CALLS = ""


class Members(Protocol):
    def __contains__(self, name: object, /) -> bool: ...

    def __getitem__(self, name: str, /) -> Agent | Society: ...


@dataclass(frozen=True, slots=True)
class Job:
    """One episode to run.

    seed: with `id` and each call's key, fixes all sampling; `rollout` tells repeats apart.
    temperature: one for all members, or a function of the member's name. 0 is greedy.
    script: serves a call from a record, or returns None to have the member reply.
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
    tool_limits: ToolLimits = field(default_factory=ToolLimits)


@dataclass(slots=True)
class _Waiting:
    run: "_SocietyRun"
    call: Call
    reply: asyncio.Future[Any]
    """Gets a member's text, or a tool's whole `Reply`."""
    tools: ToolRunner | None = None


@dataclass(slots=True)
class _SocietyRun:
    """A society in an episode. A member that is itself a society gets another, under its role's prefix."""

    runtime: "Runtime"
    job: Job
    episode: Episode
    society: Society
    problem: Problem
    prefix: str = ""
    depth: int = 0
    calls_by_role: Counter[str] = field(default_factory=Counter)
    member_by_role: dict[str, str] = field(default_factory=dict)
    faults: list[Exception] = field(default_factory=list)

    async def play(self, key: str = "") -> str:
        # Not seeded by rollout, so that a replay of an episode gets the same random numbers.
        rng = random.Random(derive_seed(self.job.seed, self.job.id, key))
        name = self.society.name
        try:
            answer = await self.society.play(self.problem, self, rng)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # It is no `Exception`, so it would end the task and leave the episode live for ever.
            raise RuntimeError(f"the society {name} awaited something that was cancelled") from error
        if answer is None:
            raise TypeError(f"the society {name} returned None, not its answer")
        if inspect.isawaitable(answer):
            raise TypeError(f"the society {name} returned a call, not its reply. Write `return await`")
        return str(answer)

    def note(self, name: str, value: Any) -> None:
        json.dumps(value)  # Fails this episode now, not the whole run when its transcript is written.
        self.episode.notes[self.prefix + name] = value

    def has_member(self, name: str) -> bool:
        return name in self.runtime.members

    def tokens_spent(self, role: str) -> int:
        own = [t.reply for t in self.episode.turns if f"{t.call.role}/".startswith(f"{self.prefix}{role}/")]
        return sum(reply.prompt_tokens + reply.reply_tokens for reply in own)

    def speak(self, call: Call) -> Awaitable[str]:
        return self._wait_for(call, self._member(call))

    def may_call_tools(self) -> bool:
        return self.calls_by_role[_TOOL_CALLS] < self.job.tool_limits.max_calls

    async def run_tool(
        self, role: str, reply: str, tools: Sequence[Tool], images: Sequence[ImageRef]
    ) -> Reply:
        """The turn's role is the caller's with `/tool` added, and its member is `tool:NAME`."""
        if not self.may_call_tools():  # Roles that act at the same time may all have found one left.
            return Reply(f"{ERROR}no calls are left.")
        self.calls_by_role[_TOOL_CALLS] += 1
        asked = find_call(reply, [tool.schema for tool in tools])
        tool = next((tool for tool in tools if asked and tool.schema.name == asked.name), None)
        given = tuple(images) if tool and tool.image_parameters else ()
        message = Message("user", reply, given if len(given) > 1 else ())
        call = Call(
            (message,), role=f"{role}/{RESULT}", kind=RESULT, image=given[0] if len(given) == 1 else None
        )
        member, runner = (
            f"tool:{tool.schema.name if tool else 'unknown'}",
            ToolRunner(tuple(tools), self.job.tool_limits),
        )
        result: Reply = await self._wait_for(call, member, runner)
        return result

    def _wait_for(self, call: Call, member: str, tools: ToolRunner | None = None) -> Awaitable[Any]:
        job, role = self.job, self.prefix + call.role
        key = f"{role}#{self.calls_by_role[role]}"
        self.calls_by_role[role] += 1
        call = replace(
            call,
            key=key,
            role=role,
            member=member,
            temperature=job.temperature(member) if callable(job.temperature) else job.temperature,
            choose=job.choose,
            seed=derive_seed(job.seed, job.id, job.rollout, key),
            keep=job.problem.question,
        )
        waiting = _Waiting(self, call, self.runtime._loop.create_future(), tools)
        self.runtime._waiting.append(waiting)
        return waiting.reply

    def _member(self, call: Call) -> str:
        """A role keeps the member that its first call got."""
        if call.role not in self.member_by_role:
            sees_image = bool(call.images)
            self.member_by_role[call.role] = self.society.member_for(
                call.role, self.runtime.members, sees_image
            )
        return self.member_by_role[call.role]

    def record(self, turn: Turn) -> None:
        self.episode.turns.append(turn)
        if self.job.on_turn:
            self.job.on_turn(turn)


class Runtime:
    """Use `run` for a list of jobs, or `submit` and `step` when they arrive over time."""

    _MAX_NESTING = 16

    def __init__(self, members: Members) -> None:
        self.members = members
        self._waiting: list[_Waiting] = []
        self._finished: list[Episode] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = idle_stopping_loop(lambda: bool(self._waiting or self._finished or not self._tasks))
        self.live = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, jobs: Iterable[Job], width: int | None = None) -> Iterator[Episode]:
        """Yield episodes as they end, with at most `width` under way, then close."""
        queue = iter(jobs)
        with self:
            while True:
                for job in itertools.islice(queue, width and width - self.live):
                    self.submit(job)
                if not self.live:
                    return
                yield from self.step()

    def submit(self, job: Job) -> Episode:
        """Returns the episode, which fills as `step` is called."""
        run = _SocietyRun(self, job, Episode(job.id, job.problem, job.rollout), job.society, job.problem)
        self.live += 1
        self._start(self._play(run))
        return run.episode

    def step(self) -> list[Episode]:
        """Answer every waiting call, run on until all wait again, and return the episodes that ended."""
        run_until_idle(self._loop)
        batches: dict[str, list[_Waiting]] = defaultdict(list)
        tool_batches: dict[ToolRunner, list[_Waiting]] = defaultdict(list)
        for waiting in self._take_waiting():
            (tool_batches[waiting.tools] if waiting.tools else batches[waiting.call.member]).append(waiting)
        for name in sorted(batches):
            self._serve(self.members[name], batches[name])
        for tools, batch in tool_batches.items():
            self._serve(tools, batch)
        run_until_idle(self._loop)
        finished, self._finished = self._finished, []
        self.live -= len(finished)
        return finished

    def close(self) -> None:
        if self._loop.is_closed():
            return
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        self._tasks.clear()
        run_until_idle(self._loop)
        self._loop.close()

    def _start(self, coroutine: Any) -> None:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _take_waiting(self) -> Iterator[_Waiting]:
        """The calls that need a member, in key order. Scripted ones are served on the way."""
        taken, self._waiting = self._waiting, []
        taken.sort(key=lambda w: (w.run.job.id, w.run.job.rollout, _natural(w.call.key)))
        for waiting in taken:
            episode, script = waiting.run.episode, waiting.run.job.script
            if waiting.reply.done() or episode.answer is not None or episode.error is not None:
                waiting.reply.cancel()
                continue
            try:
                scripted = script(waiting.call) if script else None
            except LookupError as error:
                waiting.run.faults.append(error)
                _deliver(waiting, error)
                continue
            if scripted is None:
                yield waiting
            else:
                _deliver(waiting, scripted, replayed=True)

    def _serve(self, member: Agent | Society, batch: list[_Waiting]) -> None:
        if isinstance(member, Society):
            for waiting in batch:
                self._start(self._delegate(member, waiting))
            return
        for waiting, result in zip(batch, member.respond([w.call for w in batch]), strict=True):
            if isinstance(result, Exception):
                waiting.run.faults.append(result)
            _deliver(waiting, result)

    async def _play(self, run: _SocietyRun) -> None:
        try:
            run.episode.answer = await run.play()
        except Exception as error:
            run.job.on_error(error)
            run.episode.error = f"{type(error).__name__}: {error}"
            # The error alone cannot tell: a society may wrap an agent's fault, or trip over its fallback.
            blameless = run.faults or isinstance(error, OSError | UnseenImages)
            run.episode.failed_on_reply = bool(run.episode.turns) and not blameless
        self._finished.append(run.episode)

    async def _delegate(self, society: Society, waiting: _Waiting) -> None:
        outer, call = waiting.run, waiting.call
        # The faults and the counter stay the episode's, so keys are unique if a society is asked twice.
        run = replace(
            outer,
            society=society,
            problem=_as_problem(call),
            prefix=f"{call.role}/",
            depth=outer.depth + 1,
            member_by_role={},
        )
        try:
            if run.depth > self._MAX_NESTING:
                raise UserError(f"The member {call.member} contains itself. Give it a cast of its own.")
            _deliver(waiting, Reply(await run.play(call.key)))
        except Exception as error:
            _deliver(waiting, error)


def _as_problem(call: Call) -> Problem:
    """The last message, with all of the call's images. Its own come first, so that its marks hold."""
    *earlier, last = as_plain(call).messages
    images = [*last.images, call.image, *(image for message in earlier for image in message.images)]
    return Problem(last.text, call.choices, images=filter(None, images))


def _natural(key: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in key.replace("#", "/").split("/")]


def _deliver(waiting: _Waiting, result: Reply | Exception, replayed: bool = False) -> None:
    if waiting.reply.done():
        return
    if isinstance(result, Exception):
        waiting.reply.set_exception(result)
        waiting.reply.exception()  # Marks it as seen, in case the episode has failed by then.
    else:
        waiting.run.record(Turn(waiting.call, result, replayed))
        waiting.reply.set_result(result if waiting.tools else result.text)
