"""Frozen linear layers on x86 CPUs, through oneDNN. torch's default kernels are much slower on AMD."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 2**16
# Packing is faster still, but holds a second copy of the weights.
_LARGEST_PACKED_MODEL_BYTES = 4 * 2**30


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


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], ""))


class _FrozenLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, pack: bool) -> None:
        self._weight, self._bias, self._pack = weight, bias, pack
        self._packed: dict[bool, Tensor] = {}

    def __call__(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            return torch.as_tensor(_WithInputGradient.apply(input, self))  # type: ignore[no-untyped-call]
        return self.multiply(input)

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        weight, bias = (self._weight.t(), None) if transposed else (self._weight, self._bias)
        if not x.numel() or (transposed and not self._pack):
            return nn.functional.linear(x, weight, bias)
        if self._pack and transposed not in self._packed:
            self._packed[transposed] = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
        return _linear(x, self._packed.get(transposed, weight), bias)


class _WithInputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer.multiply(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.multiply(gradient, transposed=True), None
