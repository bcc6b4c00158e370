"""Attention on a CPU. torch's fused kernel copies the KV cache for every query head, and is slow on AMD."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from immo.agents import cpu_linear

_NAME = "immo_sdpa"
# These have no bias, cap or sink in their attention.
_PLAIN_ATTENTION = ("llama", "mistral", "qwen2", "qwen3", "idefics3_vision", "smolvlm_vision")
_FEWEST_SCORES_BY_HEAD = 2**18
_MOST_SCORES_AT_ONCE = 2**24


def speed_up_attention(config: Any) -> None:
    for part in (config.get_text_config(), getattr(config, "vision_config", None)):
        if part and part.model_type in _PLAIN_ATTENTION and part._attn_implementation == "sdpa":
            part._attn_implementation = _NAME


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    rows, heads, tokens, width = query.shape
    scale, mask = options.get("scaling") or width**-0.5, attention_mask
    if mask is None and tokens > 1 and module.is_causal:
        mask = torch.ones(1, 1, tokens, key.shape[2], dtype=torch.bool).tril()
    # The query heads that share a key head become further query positions of that head.
    folded = query.reshape(rows, key.shape[1], -1, width)
    scores_by_head = folded.shape[2] * key.shape[2]

    if mask is None and scores_by_head >= _FEWEST_SCORES_BY_HEAD and cpu_linear.suits(query, key, value):
        return _unfolded(_head_by_head(folded * scale, key, value), query), None
    if query.dtype == torch.bfloat16 and rows * key.shape[1] * scores_by_head <= _MOST_SCORES_AT_ONCE:
        return _unfolded(_all_at_once(folded * scale, key, value, mask), query), None
    if attention_mask is None:
        return sdpa_attention_forward(module, query, key, value, None, **options)
    repeated = attention_mask.repeat(1, 1, heads // key.shape[1], 1)
    attended = torch.nn.functional.scaled_dot_product_attention(folded, key, value, repeated, scale=scale)
    return _unfolded(attended, query), None


def _head_by_head(query_BHQD: Tensor, key_BHTD: Tensor, value_BHTD: Tensor) -> Tensor:
    """For an image's patches: one head's scores stay in the processor's cache."""
    heads = zip(query_BHQD.flatten(0, 1), key_BHTD.flatten(0, 1), value_BHTD.flatten(0, 1), strict=True)
    return torch.stack(
        [
            cpu_linear.linear(cpu_linear.linear(q, k.contiguous()).softmax(-1), v.t().contiguous())
            for q, k, v in heads
        ]
    )


def _all_at_once(query_BHQD: Tensor, key_BHTD: Tensor, value_BHTD: Tensor, mask: Tensor | None) -> Tensor:
    """Plain products, which in bfloat16 go through oneDNN."""
    scores_BHQT = query_BHQD @ key_BHTD.transpose(2, 3)
    if mask is not None:
        bias = torch.where(mask, 0.0, torch.finfo(scores_BHQT.dtype).min / 2).to(scores_BHQT.dtype)
        scores_BHQT = (scores_BHQT.unflatten(2, (-1, mask.shape[2])) + bias[:, :, None]).flatten(2, 3)
    return scores_BHQT.softmax(-1) @ value_BHTD


def _unfolded(attended: Tensor, query_BHTD: Tensor) -> Tensor:
    return attended.reshape(query_BHTD.shape).transpose(1, 2).contiguous()


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
