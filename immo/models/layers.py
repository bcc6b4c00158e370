"""Which of a model's layers see images, which can take an adapter, and how weights are named."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from immo.utils.errors import UserError

DIGEST_LENGTH = 24
_QUERY_AND_VALUE = (
    *("q_proj", "v_proj", "q", "v", "query", "value"),
    *("c_attn", "query_key_value", "qkv_proj", "q_b_proj", "kv_b_proj"),
)
_STATE_SPACE_INPUT = ("in_proj",)
# Mamba reads this layer's weight and never calls it, so an adapter on it would do nothing.
_NEVER_CALLED = "dt_proj"


class Layers:
    """Of a model that has no adapter yet. `linear`: the language model's linear layers, without its head."""

    def __init__(self, model: Any, vision_modules: Sequence[str]) -> None:
        self.vision_modules = tuple(vision_modules)
        head = model.get_output_embeddings()
        self.linear = [
            path
            for path, module in model.named_modules()
            if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
            and module is not head
            and not self.is_vision(path)
        ]

    def is_vision(self, name: str) -> bool:
        return any(name == module or name.startswith(f"{module}.") for module in self.vision_modules)

    def lora_targets(self, names: Sequence[str] | None) -> list[str]:
        """Full paths, so that a vision layer of the same name is never adapted."""
        if names:
            return self._named(names)
        return self._named(_QUERY_AND_VALUE) or self._named(_STATE_SPACE_INPUT) or self.linear

    def adapted_by(self, tensors: Iterable[str]) -> list[str]:
        """The layers that an adapter is on, from the names of its tensors."""
        adapted = {layout_free(name.partition(".lora_")[0]) for name in tensors}
        return [path for path in self.linear if layout_free(path) in adapted]

    def check_targets(self, names: Sequence[str] | None, label: str) -> None:
        if unmatched := [name for name in names or () if not self._named([name])]:
            known = sorted({path.rpartition(".")[2] for path in self.linear} - {_NEVER_CALLED})
            raise UserError(f"{label} has no layers {unmatched} that take LoRA. Try {known}.")

    def _named(self, names: Sequence[str]) -> list[str]:
        endings = tuple(f".{name}" for name in names)
        return [p for p in self.linear if f".{p}".endswith(endings) and not p.endswith(_NEVER_CALLED)]


def outside_language_model(model: Any) -> list[str]:
    """The paths of all that is not the decoder, its embeddings or its head: towers and projectors."""
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())

    def others(module: nn.Module, prefix: str) -> list[str]:
        found = [prefix + name for name, _ in module.named_parameters(recurse=False)]
        for name, child in module.named_children():
            if child not in parts:
                holds_a_part = any(inner in parts for inner in child.modules())
                found += others(child, f"{prefix}{name}.") if holds_a_part else [prefix + name]
        return found

    return [] if model in parts else others(model, "")


def weights_digest(about: str, weights: Iterable[Tensor]) -> str:
    """Of a text that describes the weights, and of their bits."""
    digest = hashlib.sha256(about.encode())
    for weight in weights:
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:DIGEST_LENGTH]


def layout_free(name: str) -> str:
    """A weight's name without the wrappers that differ between a model's classes and versions."""
    wrappers = ("base_model", "model", "language_model", "vision_model")
    return ".".join(part for part in name.split(".") if part not in wrappers)
