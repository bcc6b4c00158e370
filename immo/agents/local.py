"""A member whose weights are in this process: it samples, scores and trains."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from immo.config.members import MemberSettings
from immo.core.episode import Call, Reply, Tokens, Turn
from immo.models.base import Base
from immo.models.batches import new_batch
from immo.models.decoding import Row, decode
from immo.models.inputs import Context, is_out_of_memory
from immo.models.prefixes import PrefixCache
from immo.models.rendering import Prompt, Renderer
from immo.models.scoring import Scores, score
from immo.utils.errors import UserError
from immo.utils.seeding import derive_seed
from immo.utils.terminal import say


class LocalAgent:
    def __init__(
        self, name: str, settings: MemberSettings, weights: Path | None = None, seed: int = 0
    ) -> None:
        self.name, self.settings, self._seed = name, settings, seed
        self.base = Base.open(settings, seed, weights)
        self.family = self.base.family
        self._renderer = Renderer(self.family, settings.max_prompt_tokens)
        self.prefixes = PrefixCache(settings.kv_cache_mb)
        self._batch_size = settings.batch_size
        self._adapter: str | None = None
        self._trained = [
            p for p in self.family.model.parameters() if settings.lora is None and p.requires_grad
        ]
        if weights:
            self._ensure_adapter(weights)

    @property
    def samples_exactly(self) -> bool:
        """Whether the sampler's log-probabilities are those that scoring would give."""
        return self.family.model.dtype == torch.float32 and not self.settings.quantize

    def respond(self, calls: Sequence[Call]) -> list[Reply | Exception]:
        self._activate(training=False)
        # The rollouts of one problem often put the same greedy call to a frozen member. It is decoded once.
        calls = [call if call.temperature else replace(call, key="", seed=0) for call in calls]
        plans: dict[Call, tuple[Prompt, list[Row]]] = {}
        results: dict[Call, Reply | Exception] = {}
        for call in dict.fromkeys(calls):
            try:
                plans[call] = self._plan(call)
            except (OSError, ValueError, UserError) as error:
                results[call] = error
        self._decode([row for _, rows in plans.values() for row in rows])
        results |= {call: self._reply(call, *plan) for call, plan in plans.items()}
        return [results[call] for call in calls]

    def tokenize_scripted_turn(self, turn: Turn) -> Turn:
        """A scripted turn with the ids that this member would have read and said."""
        prompt = self._renderer.prompt(turn.call, self._max_tokens(turn.call))
        tokens = Tokens(prompt.ids, self._renderer.scripted_ids(turn.call, prompt, turn.text))
        return replace(turn, reply=replace(turn.reply, tokens=tokens, prompt_trimmed=prompt.trimmed))

    def score(self, turns: Sequence[Turn]) -> Scores:
        self._activate(training=torch.is_grad_enabled())
        return score(self.base, turns)

    def trainable(self) -> dict[str, nn.Parameter]:
        self._ensure_adapter()
        if self._adapter:
            return self.base.adapter_parameters(self._adapter)
        return {name: value for name, value in self.family.model.named_parameters() if value.requires_grad}

    def save(self, folder: Path) -> None:
        self._ensure_adapter()
        if self._adapter:
            self.base.save_adapter(self._adapter, folder)
        else:
            self.family.model.save_pretrained(folder)
            self.family.processor.save_pretrained(folder)

    def _ensure_adapter(self, weights: Path | None = None) -> None:
        if self.settings.lora and not self._adapter:
            self._adapter = self.base.add_adapter(
                self.settings.lora, derive_seed(self._seed, self.name), weights
            )
            self._trained = list(self.base.adapter_parameters(self._adapter).values())

    def _activate(self, training: bool) -> None:
        self.base.use(self._adapter)
        # torch counts every change that is made to a tensor in place.
        self.prefixes.use_weights(sum(parameter._version for parameter in self._trained))
        # No dropout is left, so train mode only switches gradient checkpointing on.
        if self.family.model.training != training:
            self.family.model.train(training)

    def _max_tokens(self, call: Call) -> int:
        return call.max_tokens or self.settings.max_new_tokens

    def _plan(self, call: Call) -> tuple[Prompt, list[Row]]:
        if any(message.images for message in call.messages):
            raise UserError(
                f"{self.name} takes one image, at the prompt's start. Cast an endpoint as {call.role}."
            )
        if call.image and not self.family.vision_modules:
            raise UserError(
                f"{call.role} is shown an image, but {self.name} ({self.settings.label}) reads only text. "
                "Cast a vision model in that role."
            )
        max_tokens = self._max_tokens(call)
        prompt = self._renderer.prompt(call, max_tokens)
        context = Context(prompt.ids, self.base.features.check(call.image) if call.image else None)
        room = (self.family.context_length or 2**31) - len(prompt.ids)
        if not call.choices or call.choose == "free":

            def is_complete(ids: list[int]) -> bool:
                stopped = bool(call.stop) and call.end_of(self._renderer.text(ids)) is not None
                return stopped or ids[-1] in self.family.end_ids

            return prompt, [Row(context, min(max_tokens, room), is_complete, call.temperature, call.seed)]

        options = [self._renderer.reply_ids(choice, prompt.reply_takes_space) for choice in call.choices]
        if (longest := max(map(len, options))) > room:
            raise UserError(f"a choice takes {longest} tokens, and {self.name} has room for {room}.")
        if call.choose == "likelihood":
            return prompt, [Row(context, len(ids), lambda _: False, forced=ids) for ids in options]
        return prompt, [Row(context, longest, lambda _: False, call.temperature, call.seed, options)]

    def _decode(self, rows: list[Row]) -> None:
        while rows := [row for row in rows if not row.done]:
            try:
                decode(new_batch(self.base, self.prefixes), rows, self._batch_size)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if min(self._batch_size, len(rows)) == 1:
                    raise UserError(
                        f"{self.name} is out of memory on a single prompt. "
                        "Lower its max_prompt_tokens, or set `quantize`."
                    ) from error
                self._batch_size = min(self._batch_size, len(rows)) // 2
                say(f"{self.name} ran out of memory, and goes on with batches of {self._batch_size}.")
                self.prefixes.clear()
                for row in rows:
                    if not row.done:
                        row.restart()

    def _reply(self, call: Call, prompt: Prompt, rows: list[Row]) -> Reply:
        row = max(rows, key=lambda row: sum(row.logprobs))
        confidence, cut_off = math.exp(sum(row.logprobs)), False
        if row.forced:
            text = call.choices[rows.index(row)]
            confidence = 1 / sum(math.exp(sum(other.logprobs) - sum(row.logprobs)) for other in rows)
        elif row.options:
            text = call.choices[row.options.index(tuple(row.ids))]
        else:
            text = self._renderer.text(row.ids)
            text, cut_off = text[: call.end_of(text)].strip(), not row.is_complete(row.ids)
        return Reply(
            text,
            Tokens(prompt.ids, tuple(row.ids), tuple(row.logprobs), tuple(row.allowed)),
            prompt_tokens=len(prompt.ids),
            reply_tokens=len(row.ids),
            confidence=confidence,
            cut_off=cut_off,
            prompt_trimmed=prompt.trimmed,
        )
