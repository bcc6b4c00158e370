"""A member whose weights are in this process: it scores and trains, and has a sampler reply."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from immo.config.members import MemberSettings
from immo.core.episode import Call, ImageRef, Reply, Turn
from immo.models.base import Base
from immo.models.devices import autocasts, device_name
from immo.models.prompts.rendering import Renderer
from immo.models.sampling.loop import Row
from immo.models.sampling.replies import Plan, ReplyPlanner
from immo.models.sampling.sampler import LocalSampler, Sampler, Weights
from immo.models.sampling.vllm.sampler import VllmSampler
from immo.models.scoring import Scorer, Scores
from immo.utils.errors import UserError
from immo.utils.seeding import derive_seed


class LocalAgent:
    def __init__(
        self, name: str, settings: MemberSettings, weights: Path | None = None, seed: int = 0
    ) -> None:
        self.name, self.settings, self._seed = name, settings, seed
        self.base = Base.open(settings, seed, weights)
        self.family = self.base.family
        self._renderer = Renderer(self.base, settings)
        self._own = own = LocalSampler(name, settings, self.base, seed, weights)
        self._sampler: Sampler = VllmSampler(name, settings, self.base, own) if settings.vllm else own
        self._scorer, self.prefixes = Scorer(self.base, self._renderer), own.prefixes
        self._autocasts = autocasts(settings, self.family.device)
        self._adapter: str | None = None
        self._trained: dict[str, nn.Parameter] = {
            key: p for key, p in self.family.model.named_parameters() if not settings.lora and p.requires_grad
        }
        if weights or self.base.start:
            self._ensure_adapter(weights)

    @property
    def samples_exactly(self) -> bool:
        """Whether the sampler's log-probabilities are those that scoring would give."""
        apart = self.settings.vllm or self._own.has_copy or self._autocasts
        return self.family.model.dtype == torch.float32 and not (self.settings.quantize or apart)

    @property
    def placement(self) -> str:
        words = [
            f"on {device_name(self.family.device)} in {str(self.family.model.dtype).removeprefix('torch.')}"
        ]
        if self._autocasts:
            words.append("training with bfloat16 autocast")
        if self.settings.bits:
            words.append(f"with {self.settings.bits}-bit weights")
        if self.settings.vllm:
            return ", ".join([*words, f"sampled by vLLM at {self.settings.vllm}"])
        if self._own.has_copy:
            words.append(f"sampled in {self.settings.sampler_dtype}")
        return ", ".join([*words, f"in batches of up to {self.settings.batch_size}"])

    @property
    def device(self) -> torch.device:
        return self.family.device

    def prepare_image(self, image: ImageRef) -> None:
        """Does the work on an image that needs no model. Any thread may call it at any time."""
        self.base.inputs.prepare(image)

    def respond(self, calls: Sequence[Call]) -> list[Reply | Exception]:
        # Both are kept for each thread, and this may not be the thread that loaded the model.
        with torch.no_grad(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            return self._respond(calls)

    def _respond(self, calls: Sequence[Call]) -> list[Reply | Exception]:
        weights = self._weights()
        # The rollouts of one problem often put the same greedy call to a frozen member. It is decoded once.
        calls = [call if call.temperature else replace(call, key="", seed=0) for call in calls]
        plans = {call: self._plan(call) for call in dict.fromkeys(calls)}
        results: dict[Call, Reply | Exception] = {}
        while plans := {call: plan for call, plan in plans.items() if call not in results}:
            rows: list[Row] = []
            for call, plan in plans.items():
                try:
                    rows += next(plan)
                except StopIteration as finished:
                    results[call] = finished.value
                except (OSError, ValueError, UserError) as error:
                    results[call] = error
            self._sampler.complete(rows, weights)
        return [results[call] for call in calls]

    def tokenize_scripted_turn(self, turn: Turn) -> Turn:
        """A scripted turn with the ids that this member would have read and said."""
        prompt = self._renderer.prompt(turn.call)
        tokens = self._renderer.scripted(turn, prompt)
        return replace(turn, reply=replace(turn.reply, tokens=tokens, prompt_trimmed=prompt.trimmed))

    def score(self, turns: Sequence[Turn], most_tokens: float = math.inf) -> Scores:
        self.base.use(self._adapter)
        self.family.set_training(torch.is_grad_enabled())
        if self.base.path != "kernel":  # CUDA graphs hold the pool's addresses.
            self.base.pool.release()
        with torch.autocast(self.family.device.type, torch.bfloat16) if self._autocasts else nullcontext():
            return self._scorer.score(turns, most_tokens)

    def micro_batches(self, items: Sequence[Sequence[Turn]], most_tokens: int) -> list[list[int]]:
        return self._scorer.micro_batches(items, most_tokens)

    def trainable(self, checkpointed: Iterable[str] = ()) -> dict[str, nn.Parameter]:
        """checkpointed: when training resumes, the names that these parameters were saved by."""
        self._ensure_adapter(checkpointed=checkpointed)
        if self._adapter:
            return self.base.adapter_parameters(self._adapter)
        if self.family.model.dtype != torch.float32:
            raise UserError(
                f"{self.name} would train its weights in {self.settings.dtype}, where small updates round to "
                "nothing. Set `dtype: auto`, which keeps them in float32 and multiplies in bfloat16 on a GPU."
            )
        return {name: value for name, value in self.family.model.named_parameters() if value.requires_grad}

    def save(self, folder: Path) -> None:
        self._ensure_adapter()
        if self._adapter:
            self.base.save_adapter(self._adapter, folder)
        else:
            self.family.model.save_pretrained(folder)
            self.family.processor.save_pretrained(folder)

    def _ensure_adapter(self, weights: Path | None = None, checkpointed: Iterable[str] = ()) -> None:
        if self.settings.lora and not self._adapter:
            self._adapter = self.base.add_adapter(
                self.settings.lora, derive_seed(self._seed, self.name), weights, checkpointed
            )
            self._trained = self.base.adapter_parameters(self._adapter)

    def _weights(self) -> Weights:
        # torch counts every change that is made to a tensor in place.
        return Weights(self._adapter, sum(p._version for p in self._trained.values()), self._trained)

    def _plan(self, call: Call) -> Plan:
        named = replace(call, member=call.member or self.name)
        return (yield from ReplyPlanner(named, self.base, self._renderer, self.settings).plan())
