"""From a call to its reply: first the thought, if the model has one, and then what it says."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace

from immo.config.members import MemberSettings
from immo.core.episode import Call, Reply, Tokens
from immo.models.base import Base
from immo.models.inputs import Ids
from immo.models.prompts.rendering import Prompt, Renderer
from immo.models.sampling.loop import Row
from immo.utils.errors import UserError

Plan = Generator[list[Row], None, Reply]
"""Yields rows, and goes on once they are decoded."""


@dataclass(slots=True)
class _Written:
    """The tokens after the prompt. A forced one has itself as its only option, and so gets no loss."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    allowed: list[Ids] = field(default_factory=list)

    def add(self, row: Row, count: int | None = None) -> None:
        self.ids += row.ids[:count]
        self.logprobs += row.logprobs[:count]
        self.allowed += row.allowed[:count]

    def force(self, ids: Ids) -> None:
        self.ids += ids
        self.logprobs += [0.0] * len(ids)
        self.allowed += [(token,) for token in ids]


class ReplyPlanner:
    """Plans the rows of one call's reply, and reads the reply from them."""

    def __init__(self, call: Call, base: Base, renderer: Renderer, settings: MemberSettings) -> None:
        self._call, self._family, self._renderer = call, base.family, renderer
        self._max_tokens = call.token_limit(settings.max_new_tokens, settings.answer_tokens)
        self._prompt: Prompt = renderer.prompt(call)
        self._context = base.inputs.context(
            self._prompt.ids, base.inputs.checked(self._prompt.images), self._prompt.text
        )
        self._free = not call.schema and (not call.choices or call.choose == "free")
        self._written, self._grammars = _Written(), base.grammars

    def plan(self) -> Plan:
        prompt = self._prompt
        if prompt.thought != "open":
            # Opening a thought is one more option beside the choices or the JSON, unless thinking is off.
            may_think = prompt.thought == "possible" and (self._free or self._renderer.thought_budget > 0)
            rows = self._reply_rows(prompt.reply_takes_space, may_think)
            yield rows
            if not (may_think and self._opens(_likeliest(rows).ids)):
                return self._reply(rows, "")
            self._written.add(_likeliest(rows))
        thought = yield from self._think()
        rows = self._reply_rows(self._renderer.takes_space_after_thought(self._call), may_think=False)
        yield rows
        return self._reply(rows, thought)

    def _think(self) -> Generator[list[Row], None, str]:
        renderer, tags = self._renderer, self._renderer.tags
        assert tags
        start, closing = renderer.escaped(self._call.start), renderer.encode(tags.closing)
        stops = self._family.stop_ids - set(closing)

        def is_complete(ids: list[int]) -> bool:
            return ids[-1] in stops or tags.closing in renderer.spelt(ids[-len(closing) - 1 :])

        ending = renderer.encode(tags.ending + start)
        choices = [len(renderer.reply_ids(choice, True)) for choice in self._call.choices]
        needed = max([min(self._max_tokens, self._room // 2), *choices])
        row = self._row(min(renderer.thought_budget, self._room - len(ending) - needed), is_complete)
        if row.max_tokens > 0:
            yield [row]
        # A model that stops in mid-thought is made to reply all the same.
        count = len(row.ids) - bool(row.ids and row.ids[-1] in stops)
        self._written.add(row, count)
        thought, closed, after = renderer.spelt(row.ids[:count]).partition(tags.closing)
        self._written.force(renderer.encode(tags.gap.removeprefix(after) + start) if closed else ending)
        return thought.strip()

    @property
    def _room(self) -> int:
        return (self._family.context_length or 2**31) - len(self._prompt.ids) - len(self._written.ids)

    def _row(self, max_tokens: int, is_complete: Callable[[list[int]], bool] = lambda _: False) -> Row:
        context = replace(self._context, ids=(*self._prompt.ids, *self._written.ids))
        seed = self._call.seed + len(self._written.ids)
        return Row(context, max_tokens, is_complete, self._call.temperature, seed)

    def _opens(self, ids: list[int]) -> bool:
        return bool(self._renderer.tags and self._renderer.spelt(ids).strip() == self._renderer.tags.opening)

    def _may_stop_at(self, token: int) -> bool:
        """Spares decoding the whole reply each time. A lone token may lose a space, or part of a letter."""
        if not self._call.stop:
            return False
        text = self._renderer.token_text(token)
        return "\ufffd" in text or any(stop[-1:] in text + " " for stop in self._call.stop)

    def _reply_rows(self, takes_space: bool, may_think: bool) -> list[Row]:
        call, renderer = self._call, self._renderer
        opening = renderer.encode(renderer.tags.opening) if may_think and renderer.tags else ()
        if self._free or call.schema:

            def is_complete(ids: list[int]) -> bool:
                stopped = self._may_stop_at(ids[-1]) and call.end_of(renderer.text(ids)) is not None
                return stopped or ids[-1] in self._family.stop_ids or (may_think and self._opens(ids))

            grammar = self._grammars.of(call.schema, opening) if call.schema else None
            return [replace(self._row(min(self._max_tokens, self._room), is_complete), grammar=grammar)]

        options = [renderer.reply_ids(choice, takes_space) for choice in call.choices]
        if (longest := max(map(len, options))) > self._room:
            raise UserError(f"a choice takes {longest} tokens, and {call.member} has room for {self._room}.")
        if not any(ids[: len(opening)] == opening for ids in options):
            options.append(opening)
        if call.choose == "likelihood":
            return [replace(self._row(len(ids)), temperature=0.0, forced=ids) for ids in options]
        return [replace(self._row(max(map(len, options))), options=options)]

    def _split_at_closing(self, ids: list[int]) -> tuple[str, str]:
        """A model may close a thought that it never opened, or think on after its budget closed one."""
        renderer, tags = self._renderer, self._renderer.tags
        if not tags or tags.closing not in (spelt := renderer.spelt(ids)):
            return "", renderer.text(ids)
        thought, _, after = spelt.rpartition(tags.closing)
        return thought.strip().removeprefix(tags.opening).strip(), renderer.text(renderer.encode(after))

    def _reply(self, rows: list[Row], thought: str) -> Reply:
        call, written, row = self._call, self._written, _likeliest(rows)
        confidence, cut_off = math.exp(sum(row.logprobs)), False
        if row.forced:
            text, choices = call.choices[rows.index(row)], rows[: len(call.choices)]
            confidence = 1 / sum(math.exp(sum(other.logprobs) - sum(row.logprobs)) for other in choices)
        elif row.options:
            text = call.choices[row.options.index(tuple(row.ids))]
        elif row.grammar:
            if row.grammar.error:
                raise UserError(f"The schema of {call.role} is too hard to keep to: {row.grammar.error}")
            text, cut_off = self._grammars.text(row.ids).strip(), not row.is_complete(row.ids)
        else:
            unopened, text = self._split_at_closing(row.ids)
            thought = f"{thought}\n{unopened}".strip()
            text, cut_off = text[: call.end_of(text)].strip(), not row.is_complete(row.ids)
        schema_from = len(written.ids) if row.grammar else None
        written.add(row)
        allowed = tuple(written.allowed) if any(written.allowed) else ()
        return Reply(
            text,
            Tokens(self._prompt.ids, tuple(written.ids), tuple(written.logprobs), allowed, schema_from),
            prompt_tokens=len(self._prompt.ids),
            reply_tokens=len(written.ids),
            confidence=confidence,
            cut_off=cut_off,
            prompt_trimmed=self._prompt.trimmed,
            thought=thought,
        )


def _likeliest(rows: list[Row]) -> Row:
    return max(rows, key=lambda row: sum(row.logprobs))
