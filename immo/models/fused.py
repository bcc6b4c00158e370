"""Layers that do the same work in fewer operations."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

_RMS_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


def fuse_norms(model: nn.Module) -> None:
    """On a GPU, torch has one kernel for what transformers does in eight."""
    for module in model.modules():
        if type(module).__name__ in _RMS_NORMS and type(module).__module__.startswith("transformers.models."):
            module.forward = partial(_rms_norm, module)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x.to(norm.weight.dtype), x.shape[-1:], norm.weight, norm.variance_epsilon)


def fuse_lora(model: nn.Module) -> None:
    """Call it after adding an adapter. Quantized and float16 layers stay as peft has them."""
    for module in model.modules():
        plain = type(module) is lora.Linear and type(module.base_layer) is nn.Linear
        if plain and module.get_parameter("base_layer.weight").dtype in (torch.float32, torch.bfloat16):
            module.__class__ = _LoraLinear


class _LoraLinear(lora.Linear):  # type: ignore[misc]
    """The update is scaled and added by the product that makes it, in the precision of the base."""

    def forward(self, x: Tensor) -> Tensor:
        [name] = self.active_adapters
        if self.disable_adapters or name not in self.scaling:
            return torch.as_tensor(self.base_layer(x))
        if name in self.lora_variant or self.lora_bias[name]:
            return torch.as_tensor(super().forward(x))
        x_ND = x.reshape(-1, x.shape[-1])
        y_NE: Tensor = self.base_layer(x_ND)
        down_RD, up_ER = (part[name].weight.to(y_NE.dtype) for part in (self.lora_A, self.lora_B))
        y_NE.addmm_(x_ND @ down_RD.T, up_ER.T, alpha=self.scaling[name])
        return y_NE.view(*x.shape[:-1], y_NE.shape[1])
