"""Calls to token ids."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from immo.core.episode import Call, Message
from immo.core.tool_calls import ACT, as_plain
from immo.core.trimming import droppable, without_oldest
from immo.models.families import EncoderDecoder, Family
from immo.models.tool_syntax import ToolSyntax
from immo.utils.errors import UserError

# Put inside any special token that a user's text spells out. Text is tokenised piece by piece
# between these marks, so the halves stay ordinary text. Unicode reserves the character for such use.
_BREAK = "\ufdd0"


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: tuple[int, ...]
    trimmed: bool
    reply_takes_space: bool


class Renderer:
    def __init__(self, family: Family, max_prompt_tokens: int) -> None:
        self._family = family
        self._max_prompt_tokens = max_prompt_tokens
        self._tool_syntax = ToolSyntax(family)
        added = [str(token) for token in family.tokenizer.added_tokens_decoder.values()]
        marks = [re.escape(token) for token in added if len(token) > 1 and not token.isspace()]
        self._special = re.compile("|".join(marks) or r"(?!)")
        self.reply_ids = lru_cache(maxsize=4096)(self._reply_ids)
        self._encode_piece = lru_cache(maxsize=256)(self._tokenize)
        family.tokenizer.encode("a")  # Clears any padding and truncation that the tokenizer was saved with.

    def prompt(self, call: Call, reply_tokens: int) -> Prompt:
        if call.tools and not self._tool_syntax.usable:
            call = as_plain(call)
        limit = self._max_prompt_tokens
        if context := self._family.context_length:
            limit = min(limit, context - min(reply_tokens, context // 2))
        whole = self._render(call, call.messages, trimmed=False)
        if len(whole.ids) <= limit:
            return whole

        def shortened(characters: int) -> Prompt:
            return self._render(call, without_oldest(call, characters), trimmed=True)

        most = sum(droppable(call))
        if (least := len(shortened(most).ids)) > limit:
            raise UserError(
                f"the question and choices alone take {least} tokens; {call.member} reads at most {limit}. "
                f"Shorten them, or raise members.{call.member}.max_prompt_tokens if the model allows."
            )
        return shortened(bisect_left(range(most), True, key=lambda n: len(shortened(n).ids) <= limit))

    def text(self, ids: Sequence[int]) -> str:
        return str(self._family.tokenizer.decode(list(ids), skip_special_tokens=True))

    def scripted_ids(self, call: Call, prompt: Prompt, text: str) -> tuple[int, ...]:
        """Like `reply_ids`, but a tool call takes the template's syntax, if the prompt did."""
        native = call.kind == ACT and call.tools and self._tool_syntax.usable
        if native and (written := self._tool_syntax.written(self._escape_special_tokens(text), call.tools)):
            return (*self._encode(written), self._family.end_id)
        return self.reply_ids(text, prompt.reply_takes_space)

    def _reply_ids(self, text: str, takes_space: bool) -> tuple[int, ...]:
        """The ids with which a model would say `text` and stop. They depend on what comes just before."""
        ids = self._encode(self._escape_special_tokens(text))
        if not isinstance(self._family, EncoderDecoder):
            before, glue = (":", " ") if takes_space else ("\n", "")
            lead, joined = (
                self._encode(before),
                self._encode(before + glue + self._escape_special_tokens(text)),
            )
            if text and joined[: len(lead)] == lead:
                ids = joined[len(lead) :]
        return (*ids, self._family.end_id)

    def _render(self, call: Call, messages: Sequence[Message], trimmed: bool) -> Prompt:
        has_image = call.image is not None
        escaped = [Message(m.speaker, self._escape_special_tokens(m.text)) for m in messages]
        text = (
            self._tool_syntax.render(escaped, call.tools)
            if call.tools
            else self._family.render(escaped, has_image)
        )
        if call.kind == "caption" and self._family.caption_prompt:
            text = self._family.caption_prompt
        elif call.start:
            text += ("" if text[-1:].isspace() else " ") + self._escape_special_tokens(call.start)
        ids = self._family.frame(self._encode(text), has_image)
        return Prompt(tuple(ids), trimmed, reply_takes_space=not text[-1:].isspace())

    def _escape_special_tokens(self, text: str) -> str:
        return self._special.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

    def _encode(self, text: str) -> list[int]:
        return [token for piece in text.split(_BREAK) for token in self._encode_piece(piece)]

    def _tokenize(self, text: str) -> list[int]:
        tokenizer = self._family.tokenizer
        if hasattr(tokenizer, "backend_tokenizer"):  # Several times as fast on one short text.
            return list(tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)
        return list(tokenizer.encode(text, add_special_tokens=False))
