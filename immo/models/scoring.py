"""Log-probabilities of recorded replies under their recorded prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from immo.core.episode import ImageRef, Tokens, Turn
from immo.models.base import Base
from immo.models.families import EncoderDecoder, Family
from immo.models.inputs import Context, common_length, padded, restricted_logprobs

_SHORTEST_SHARED_PREFIX = 16


@dataclass(frozen=True, slots=True)
class Scores:
    """One entry per reply token, turn after turn."""

    logprobs_N: Tensor
    entropy_N: Tensor
    hidden_ND: Tensor


@dataclass(slots=True)
class _Pass:
    """One row of a forward pass, and the turns whose replies lie in it."""

    ids: tuple[int, ...]
    image: ImageRef | None
    turns: list[Tokens]


def passes(turns: Sequence[Turn], family: Family) -> list[_Pass]:
    """A turn joins the one before only if its prompt extends that one's prompt and reply, id for id."""
    rows: list[_Pass] = []
    for turn in turns:
        tokens, image = turn.reply.tokens, turn.call.image
        assert tokens, "only a local model's turns can be scored"
        if isinstance(family, EncoderDecoder):
            rows.append(_Pass(tokens.prompt_ids, image, [tokens]))
            continue
        ids = tokens.prompt_ids + tokens.reply_ids[:-1]
        if rows and rows[-1].image == image and tokens.prompt_ids[: len(rows[-1].ids)] == rows[-1].ids:
            rows[-1].ids = ids
            rows[-1].turns.append(tokens)
        else:
            rows.append(_Pass(ids, image, [tokens]))
    return rows


def score(base: Base, turns: Sequence[Turn]) -> Scores:
    family, rows = base.family, passes(turns, base.family)
    hashed = {image: base.features.check(image) for image in {row.image for row in rows} if image}
    contexts = [Context(row.ids, hashed[row.image] if row.image else None) for row in rows]
    features = base.features.of([context.image for context in contexts])
    ids_BT, mask_BT = padded([row.ids for row in rows], family.device)
    recorded = [(index, tokens) for index, row in enumerate(rows) for tokens in row.turns]
    at_rows = [index for index, tokens in recorded for _ in tokens.reply_ids]

    if isinstance(family, EncoderDecoder):
        shifted = [(family.decoder_start_id, *tokens.reply_ids[:-1]) for _, tokens in recorded]
        encoded_BSD = family.encode(ids_BT, mask_BT, features)
        inputs = family.decoder_inputs(padded(shifted, family.device)[0], encoded_BSD, mask_BT)
        at = [step for row in shifted for step in range(len(row))]
    else:
        at = [len(t.prompt_ids) - 1 + step for _, t in recorded for step in range(len(t.reply_ids))]
        shared = min(common_length([context.key(family.image_token_id) for context in contexts]), min(at))
        shared, inputs = _after_shared_prefix(family, family.embed(ids_BT, features), shared)
        at = [position - shared for position in at]
    hidden_ND, logits_NV = family.forward((at_rows, at), **inputs)

    steps = [
        (turn, tokens, i)
        for turn, (_, tokens) in zip(turns, recorded, strict=True)
        for i in range(len(tokens.reply_ids))
    ]
    logprobs_NV = restricted_logprobs(
        logits_NV,
        [turn.call.temperature for turn, _, _ in steps],
        [tokens.allowed[i] if tokens.allowed else () for _, tokens, i in steps],
    )
    replies_N1 = torch.tensor([[tokens.reply_ids[i]] for _, tokens, i in steps], device=family.device)
    entropy_N = torch.special.entr(logprobs_NV.detach().exp()).sum(-1)
    return Scores(logprobs_NV.gather(1, replies_N1)[:, 0], entropy_N, hidden_ND)


def _after_shared_prefix(family: Family, embeds_BTD: Tensor, shared: int) -> tuple[int, dict[str, Any]]:
    """Run what all rows begin with once; gradients flow back through its states.

    Rows are padded on the right and attention is causal, so no mask is needed.
    """
    cacheable = family.has_kv_cache and not family.settings.gradient_checkpointing
    if len(embeds_BTD) == 1 or shared < _SHORTEST_SHARED_PREFIX or not cacheable:
        return 0, {"inputs_embeds": embeds_BTD}
    cache = DynamicCache()
    family.forward((slice(0), 0), inputs_embeds=embeds_BTD[:1, :shared], cache=cache)
    cache.batch_repeat_interleave(len(embeds_BTD))
    return shared, {"inputs_embeds": embeds_BTD[:, shared:], "cache": cache}
