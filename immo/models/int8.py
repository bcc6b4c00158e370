"""8-bit weights whose products do not depend on the batch.

bitsandbytes also rounds the inputs, except in the columns where any row of the batch is large. A reply's
log-probabilities would then change with its neighbours, and PPO would take that change for an update.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def keep_inputs_unrounded(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight.dtype == torch.int8:
            rounded: Any = module.weight  # SCB holds each row's largest magnitude, which is stored as 127.
            module.forward = partial(_linear, rounded.data, rounded.SCB[:, None] / 127, module.bias)  # type: ignore[method-assign]


def _linear(weight_OI: Tensor, scale_O1: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    arguments = (input, weight_OI, scale_O1.to(input.dtype))
    product: Tensor = _Product.apply(*arguments) if input.requires_grad else _multiply(*arguments)  # type: ignore[no-untyped-call]
    return product if bias is None else product + bias.to(product.dtype)


def _multiply(x: Tensor, weight_OI: Tensor, scale_O1: Tensor) -> Tensor:
    return nn.functional.linear(x, weight_OI * scale_O1)


class _Product(torch.autograd.Function):
    """Keeps the 8-bit weights for the backward pass, where autograd would keep the expanded ones."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_OI: Tensor, scale_O1: Tensor) -> Tensor:
        ctx.weight_OI, ctx.scale_O1 = weight_OI, scale_O1
        return _multiply(x, weight_OI, scale_O1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ (ctx.weight_OI * ctx.scale_O1), None, None
