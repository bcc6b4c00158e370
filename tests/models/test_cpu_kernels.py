from types import SimpleNamespace

import pytest
import torch

from immo.models import attention, cpu_linear


def test_the_fast_cpu_linear_equals_torchs():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 384).requires_grad_(False), torch.randn(2, 5, 256, requires_grad=True)
    expected = layer(x)
    cpu_linear.speed_up_frozen_linears(layer)
    torch.testing.assert_close(layer(x), expected, atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(y.square().sum(), x) for y in (layer(x), expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "padded"),
    [
        (9, 9, 2, False),
        (5, 12, 2, True),
        (1, 12, 2, True),
        (1, 12, 1, False),
    ],
)
def test_the_fast_attention_equals_the_formula(queries, keys, key_heads, padded, trains, dtype, tolerance):
    torch.manual_seed(0)
    shapes = [(2, 4, queries, 8), (2, key_heads, keys, 8), (2, key_heads, keys, 8)]
    query, key, value = (torch.randn(shape).to(dtype).requires_grad_(trains) for shape in shapes)
    visible = torch.ones(2, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    visible[0, :, :, :3] &= not padded

    repeated = [part.float().repeat_interleave(4 // key_heads, 1) for part in (key, value)]
    scores = (0.3 * query.float() @ repeated[0].transpose(2, 3)).masked_fill(~visible, -torch.inf)
    expected = (scores.softmax(-1) @ repeated[1]).transpose(1, 2)
    module = SimpleNamespace(is_causal=True, num_key_value_groups=4 // key_heads)
    attended = attention._attend(module, query, key, value, visible if padded else None, scaling=0.3)[0]

    torch.testing.assert_close(attended.float(), expected, atol=tolerance, rtol=tolerance)
    if trains:
        gradients = (torch.autograd.grad(y.sum(), (query, key, value)) for y in (attended, expected))
        torch.testing.assert_close(*gradients, atol=4 * tolerance, rtol=4 * tolerance)
