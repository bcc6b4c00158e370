"""Frozen linear layers on x86 CPUs, through oneDNN. torch's default kernels are much slower on AMD."""

import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 2**16
# Packing is faster still, but holds a second copy of the weights.
_LARGEST_PACKED_MODEL_BYTES = 4 * 2**30
_VISION_MLPS = ("Idefics3VisionMLP", "SmolVLMVisionMLP")


def speed_up_frozen_linears(model: nn.Module) -> None:
    available = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    if not available or platform.machine().lower() not in ("x86_64", "amd64"):
        return
    pack = sum(parameter.nbytes for parameter in model.parameters()) <= _LARGEST_PACKED_MODEL_BYTES
    for module in model.modules():
        if (
            type(module) is nn.Linear
            and not module.weight.requires_grad
            and module.weight.numel() >= _SMALLEST_WEIGHT
            and module.weight.dtype in (torch.float32, torch.bfloat16)
        ):
            module.forward = _FrozenLinear(module.weight, module.bias, pack)  # type: ignore[method-assign]
    mlp: Any
    for mlp in model.modules():
        if type(mlp).__name__ in _VISION_MLPS and mlp.config.hidden_act == "gelu_pytorch_tanh":
            mlp.forward = partial(_vision_mlp, mlp)


def _vision_mlp(mlp: Any, x: Tensor) -> Tensor:
    """On its own, the activation takes as long as the product before it. oneDNN does both in that time."""
    if isinstance(mlp.fc1.forward, _FrozenLinear) and not x.requires_grad:
        return torch.as_tensor(mlp.fc2(mlp.fc1.forward.multiply(x, gelu=True)))
    return torch.as_tensor(type(mlp).forward(mlp, x))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    after, kind = ("gelu", "tanh") if gelu else ("none", "")
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, after, [], kind))


class _FrozenLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, pack: bool) -> None:
        self._weight, self._bias, self._pack = weight, bias, pack
        self._packed: dict[bool, Tensor] = {}

    def __call__(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            return torch.as_tensor(_WithInputGradient.apply(input, self))  # type: ignore[no-untyped-call]
        return self.multiply(input)

    def multiply(self, x: Tensor, transposed: bool = False, gelu: bool = False) -> Tensor:
        weight, bias = (self._weight.t(), None) if transposed else (self._weight, self._bias)
        if not x.numel() or (transposed and not self._pack):
            return nn.functional.linear(x, weight, bias)
        if self._pack and transposed not in self._packed:
            self._packed[transposed] = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
        return _linear(x, self._packed.get(transposed, weight), bias, gelu)


class _WithInputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer.multiply(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.multiply(gradient, transposed=True), None
