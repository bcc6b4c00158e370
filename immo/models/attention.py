"""Our attention for transformers' models.

It reads a pool of states where it is given `paging`. On a CPU it also spares grouped-query attention a copy
of the whole KV cache for every query head.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "immo_sdpa"
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "opt")


def attend_without_repeating(text_config: Any) -> bool:
    """Returns whether the model now uses our attention."""
    if text_config.model_type in _MODEL_TYPES and text_config._attn_implementation == "sdpa":
        text_config._attn_implementation = _NAME
    return bool(text_config._attn_implementation == _NAME)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    if paging := options.get("paging"):
        return paging.attend(module.layer_idx, query, key, value, options["scaling"]), None
    if attention_mask is None or query.device.type != "cpu" or query.shape[1] == key.shape[1]:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    rows, heads, tokens, width = query.shape
    # The query heads that share a key head become further query positions of that head.
    folded = query.reshape(rows, key.shape[1], -1, width)
    mask = attention_mask.repeat(1, 1, heads // key.shape[1], 1)
    attended = torch.nn.functional.scaled_dot_product_attention(
        folded, key, value, mask, scale=options.get("scaling")
    )
    return attended.reshape(rows, heads, tokens, width).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
