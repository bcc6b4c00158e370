"""The sampler: it checks the server, keeps it on the learner's weights, and stands in while it is away."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from immo.config.members import MemberSettings
from immo.models.base import ADAPTER_FILE, Base
from immo.models.families.blip import Blip2Opt, BlipVqa
from immo.models.inputs import Context
from immo.models.sampling.loop import Row
from immo.models.sampling.sampler import Sampler, Weights
from immo.models.sampling.vllm.client import Client, Generated, ServedAdapter, ServerFault
from immo.models.sampling.vllm.rows import Completer
from immo.utils.errors import UserError
from immo.utils.terminal import say, warn

_PROBE_TOKENS = 16
# In nats a token. Rounding gives a few hundredths, and another model several.
_LARGEST_GAP = 0.5
_NO_CHANGE = 1e-3


class VllmSampler:
    """A fault at the first contact is refused. After that, `own` samples whenever the server cannot."""

    def __init__(self, name: str, settings: MemberSettings, learner: Base, own: Sampler) -> None:
        if isinstance(learner.family, Blip2Opt | BlipVqa):
            raise UserError(f"{name} is a BLIP model, which only our own sampler runs. Remove its `vllm`.")
        self._name, self._settings, self._learner, self._own = name, settings, learner, own
        self._client = Client(settings.vllm or "")
        self._completer = Completer(self._client, learner.family)
        self._adapter: ServedAdapter | None = None
        self._served: Weights | None = None
        self._model = self._fault = ""
        self._has_worked, self._length = False, 0

    def complete(self, rows: Sequence[Row], weights: Weights) -> None:
        # A forced row is only scored, which is the learner's work.
        if sampled := [row for row in rows if not row.forced]:
            # A server that has restarted since the last batch fails once, for want of the adapter.
            fault = self._attempt(sampled, weights, checked=self._served is not None)
            self._report(fault)
        if left := [row for row in rows if not row.done]:
            for row in left:
                row.restart()
            self._own.complete(left, weights)

    def _attempt(self, rows: Sequence[Row], weights: Weights, checked: bool) -> str:
        try:
            first_adapter = bool(weights.adapter) and not (self._served and self._served.adapter)
            if not checked or first_adapter:
                self._connect(
                    max((row.context for row in rows), key=lambda c: (bool(c.images), -len(c.ids))), weights
                )
            elif weights != self._served:
                self._serve(weights)
            self._completer.complete(self._model, rows, self._length)
        except ServerFault as fault:
            self._served = None
            return self._attempt(rows, weights, checked=False) if checked else str(fault)
        return ""

    def _report(self, fault: str) -> None:
        server = f"The vLLM server at {self._client.url}"
        if fault and not self._has_worked:
            raise UserError(
                f"{server} cannot sample for {self._name}: {fault} See docs/gpus.md for its command."
            )
        if fault and not self._fault:
            warn(f"{server} failed: {fault} {self._name} samples by itself until it is back.")
        if self._fault and not fault:
            say(f"{server} samples for {self._name} again.")
        self._fault, self._has_worked = fault, True

    def _serve(self, weights: Weights) -> None:
        if self._adapter:
            self._adapter.unload()
        if weights.adapter:
            self._adapter = ServedAdapter(self._client, partial(self._learner.save_adapter, weights.adapter))
            self._model = self._adapter.name
        self._served = weights

    def _connect(self, context: Context, weights: Weights) -> None:
        """vLLM answers all of these mistakes with wrong numbers, not with an error, so each is tried."""
        self._model, self._length = self._client.base_model()
        self._check_length()
        self._serve(weights)
        only = self._completer.generate(self._model, context, max_tokens=1, allowed_token_ids=[0])
        if abs(only.logprobs[0]) > _NO_CHANGE:
            raise ServerFault(
                "its log-probabilities leave out the temperature and the choices. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        self._check_model(context, weights)
        if weights.adapter:
            self._check_layers(context, weights.adapter)

    def _check_length(self) -> None:
        settings, length = self._settings, self._length
        thought = settings.max_thought_tokens if settings.thinking else 0
        needed = settings.max_prompt_tokens + settings.max_new_tokens + thought
        if length < (needed := min(needed, self._learner.family.context_length or needed)):
            raise ServerFault(
                f"it holds {length} tokens, and a prompt with its reply may take {needed}. "
                "Raise its --max-model-len, or lower `max_prompt_tokens`."
            )

    def _check_model(self, context: Context, weights: Weights) -> None:
        _, ids, logprobs = self._probe(self._model, context)
        row = Row(context, len(ids), lambda _: False, forced=tuple(ids))
        known = max(ids) < self._learner.family.text_config.vocab_size
        if known:
            self._own.complete([row], weights)
        gaps = [abs(ours - theirs) for ours, theirs in zip(row.logprobs, logprobs, strict=False)]
        if not known or sum(gaps) / len(gaps) > _LARGEST_GAP:
            raise ServerFault(
                f"its log-probabilities are far from those of {self._settings.label} here. "
                "Serve the same base model and revision, in a like precision."
            )

    def _check_layers(self, context: Context, adapter: str) -> None:
        """An adapter that changes one kind of layer alone must change the reply."""
        kinds: set[str] = set()

        def write(changed: str, folder: Path) -> None:
            self._learner.save_adapter(adapter, folder)
            tensors, generator = load_file(folder / ADAPTER_FILE), torch.Generator().manual_seed(0)
            for name, tensor in tensors.items():
                layer, _, part = name.partition(".lora_")
                if "B" in part:
                    kinds.add(kind := re.sub(r"\.\d+\.", ".N.", layer))
                    tensors[name] = torch.randn(tensor.shape, generator=generator) * (kind == changed)
            save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / ADAPTER_FILE)

        def reply(changed: str) -> list[float]:
            served = ServedAdapter(self._client, partial(write, changed))
            return self._probe(served.name, context, tokens=4).logprobs

        unchanged = reply("")
        for kind in sorted(kinds):
            if all(abs(a - b) < _NO_CHANGE for a, b in zip(reply(kind), unchanged, strict=False)):
                raise ServerFault(
                    f"it ignores LoRA on {kind.removeprefix('base_model.model.')}. "
                    "Leave that layer out of `lora.targets`, or remove `vllm`."
                )

    def _probe(self, model: str, context: Context, tokens: int = _PROBE_TOKENS) -> Generated:
        room = min(self._learner.family.context_length or self._length, self._length) - len(context.ids)
        most = min(tokens, room, self._settings.max_new_tokens)
        return self._completer.generate(model, context, max_tokens=most, temperature=1.0, seed=0)
