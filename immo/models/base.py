"""Loaded weights, shared by every LoRA member that names them."""

from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import peft
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from immo.config.members import LoraSettings, MemberSettings
from immo.models.families import Family
from immo.models.features import FeatureCache
from immo.models.loading import load_family
from immo.utils.errors import UserError

_ADAPTER_FILE = "adapter_model.safetensors"
_PER_MEMBER = {"lora", "tool_format", "max_new_tokens", "max_prompt_tokens", "batch_size", "kv_cache_mb"}
_shared: "WeakValueDictionary[tuple[str, int], Base]" = WeakValueDictionary()


class Base:
    def __init__(self, family: Family) -> None:
        self.family = family
        self.features = FeatureCache(family)
        self._adapted: Any = None
        self._active: str | None = None

    @staticmethod
    def open(settings: MemberSettings, seed: int, weights: Path | None) -> "Base":
        if settings.lora is None:
            return Base(load_family(settings, seed, weights))
        key = (settings.model_dump_json(exclude=_PER_MEMBER), seed if settings.build else 0)
        return _shared.get(key) or _shared.setdefault(key, Base(load_family(settings, seed)))

    def add_adapter(self, lora: LoraSettings, seed: int, weights: Path | None) -> str:
        targets = self.family.lora_targets(self.family.model, lora.targets)
        if not targets:
            known = sorted({path.rpartition(".")[2] for path in self.family.linear_layers(self.family.model)})
            raise UserError(f"{self.family.settings.label} has no layers {lora.targets}. Try {known}.")
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
        name = f"member_{len(self._adapted.peft_config) if self._adapted else 0}_"
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            if self._adapted:
                self._adapted.add_adapter(name, config)
            else:
                self._adapted = peft.get_peft_model(self.family.model, config, name)
                if self.family.settings.gradient_checkpointing:
                    self.family.model.disable_input_require_grads()
        self._switch(name)
        for parameter in self.adapter_parameters(name).values():
            parameter.data = parameter.data.float()
        if weights:
            self._load_adapter(name, weights)
        return name

    def use(self, adapter: str | None) -> None:
        if adapter != self._active:
            self._switch(adapter)

    def adapter_parameters(self, adapter: str) -> dict[str, nn.Parameter]:
        """Under the names that peft saves them by."""
        named = self._adapted.named_parameters()
        return {name.replace(f".{adapter}.", "."): value for name, value in named if f".{adapter}." in name}

    def save_adapter(self, adapter: str, folder: Path) -> None:
        config = self._adapted.peft_config[adapter]
        config.base_model_name_or_path = self.family.settings.model
        config.save_pretrained(str(folder))
        tensors = {name: value.detach().cpu() for name, value in self.adapter_parameters(adapter).items()}
        save_file(tensors, folder / _ADAPTER_FILE, metadata={"format": "pt"})

    def _load_adapter(self, adapter: str, folder: Path) -> None:
        try:
            stored = load_file(folder / _ADAPTER_FILE)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read the adapter in {folder}: {error}") from error
        parameters = self.adapter_parameters(adapter)
        if {k: v.shape for k, v in stored.items()} != {k: v.shape for k, v in parameters.items()}:
            raise UserError(
                f"The adapter in {folder} does not fit this member's `model` and `lora` settings."
            )
        for name, parameter in parameters.items():
            parameter.data.copy_(stored[name])

    def _switch(self, adapter: str | None) -> None:
        if adapter:
            self._adapted.base_model.enable_adapter_layers()
            self._adapted.set_adapter(adapter)
        else:
            self._adapted.base_model.disable_adapter_layers()
        self._active = adapter
