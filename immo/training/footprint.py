"""What a stage would download, train and hold in memory, worked out from the models' configs alone."""

import math
from typing import Any

import peft
import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from immo.config.members import MemberSettings
from immo.ensemble import Ensemble
from immo.ensemble.casting import members_of
from immo.models.base import sharing_key
from immo.models.building import build
from immo.models.families import GeneralVlm, family_of
from immo.models.families.base import has_only_attention
from immo.models.loading import read_config, without_weights
from immo.utils.files import Record

_GIB = 2**30
# The weight, its gradient and that gradient's flat copy, and Adam's two moments, all in float32.
_BYTES_PER_TRAINED = 20
_RUNTIME_GIB = 1.0


def footprint(ensemble: Ensemble, stage: str) -> Record:
    """Members rest side by side, but only one generates or trains at a time. The teacher works alone.

    A model that members share is counted under the first of them.
    """
    config = ensemble.config
    names = members_of(ensemble.setup, ensemble.society())
    if stage != "ppo" and not config.sft.dialogues and config.prep.teacher in ensemble:
        names.append(config.prep.teacher)
    local = {name: member for name in names if (member := ensemble.setup.resolve(name)[0]).is_local}
    settings = config.ppo if stage == "ppo" else config.sft
    members = {}
    for name, member in local.items():
        trains = stage != "prep" and name != config.prep.teacher and name in (settings.members or local)
        members[name] = member_footprint(member, stage if trains else None, settings.micro_batch_tokens)
        earlier = [other for other in members if other not in (name, config.prep.teacher)]
        if member.model and any(local[other].model == member.model for other in earlier):
            members[name]["download_gib"] = 0
        twins = [other for other in earlier if sharing_key(local[other]) == sharing_key(member)]
        if member.model and member.lora and name != config.prep.teacher and any(local[t].lora for t in twins):
            members[name]["weights_gib"] = 0
    teacher = [members[config.prep.teacher]] if config.prep.teacher in members else []
    society = [member for name, member in members.items() if name != config.prep.teacher]
    return {"members": members, "peak_gib": _RUNTIME_GIB + max(_peak(teacher), _peak(society))}


def _peak(members: list[Record]) -> float:
    resting = sum(m["weights_gib"] + m["training_gib"] + m["kv_kept_gib"] for m in members)
    working = (max(m["kv_cache_gib"] - m["kv_kept_gib"], m["activations_gib"]) for m in members)
    return float(resting + max(working, default=0))


def member_footprint(member: MemberSettings, trained_in: str | None, micro_batch_tokens: int) -> Record:
    config, start = (
        (build(member.build, 0)[0].config, None) if member.build else read_config(member.model or "", member)
    )
    family, text = family_of(config), config.get_text_config()
    model = without_weights(config, member.trust_remote_code)
    layers = family.layers_of(model)
    # Sized for the GPU that a dry run plans for, wherever it is made.
    width = 4 if member.dtype == "float32" or (member.dtype == "auto" and member.lora is None) else 2

    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    language = {name: size for name, size in sizes.items() if not layers.is_vision(name)}
    weights = width * sum(sizes.values())
    if member.quantize:
        linear = sum(model.get_submodule(path).weight.numel() for path in layers.linear)
        weights -= int((width - member.quantize / 8 - 1 / 64) * linear)

    trained = training = 0
    if trained_in and member.lora:
        if start:
            with torch.device("meta"):
                peft.inject_adapter_in_model(start.config(), model)
            trained = sum(
                p.numel() for n, p in model.named_parameters() if p.requires_grad and not layers.is_vision(n)
            )
        else:
            layers.check_targets(member.lora.targets, member.label)
            targets = (model.get_submodule(path) for path in layers.lora_targets(member.lora.targets))
            trained = sum(member.lora.rank * sum(layer.weight.shape) for layer in targets)
        training = (_BYTES_PER_TRAINED + 4 * (trained_in == "ppo")) * trained
    elif trained_in:
        trained = sum((sizes if member.train_vision else language).values())
        training = (_BYTES_PER_TRAINED - 4) * trained + weights * (trained_in == "ppo")

    per_token = _cached_per_token(text) * width
    longest = (
        member.max_prompt_tokens + member.max_new_tokens + bool(member.thinking) * member.max_thought_tokens
    )
    kept_mb = member.kv_cache_mb if family is not GeneralVlm and has_only_attention(text) else 0
    # While a batch is put together, its states exist twice.
    kv_cache = 2 * member.batch_size * (longest * per_token + _delta_net_bytes(text)) + kept_mb * 2**20
    # A layer keeps about 24 vectors a token for the backward pass; with checkpointing, all but one keep 1.
    vectors = 24 + text.num_hidden_layers * (1 if member.gradient_checkpointing else 24)
    per_trained_token = vectors * text.hidden_size * width + 4 * text.vocab_size
    return {
        "model": member.label,
        "trained_parameters": trained,
        "download_gib": 0
        if member.build
        else sum(sizes.values()) * (config.dtype or torch.float32).itemsize / _GIB,
        "weights_gib": weights / _GIB,
        "training_gib": training / _GIB,
        "kv_bytes_per_token": per_token,
        "kv_cache_gib": kv_cache / _GIB,
        "kv_kept_gib": kept_mb / 1024,
        "activations_gib": bool(trained_in) * max(micro_batch_tokens, longest) * per_trained_token / _GIB,
    }


def _cached_per_token(text: Any) -> int:
    """Keys and values, over the layers that have their own."""
    total = 0
    for kind, layer in zip(get_layer_types_and_kwargs(text)[0], text.per_layer_config, strict=False):
        if kind not in ("linear_attention", "conv", "dummy") and hasattr(layer, "num_attention_heads"):
            heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
            total += (
                2
                * heads
                * (getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)
            )
    return total


def _delta_net_bytes(text: Any) -> int:
    """A row's recurrent state, which is held in float32. Other kinds of recurrent state are far smaller."""
    names = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    layers = get_layer_types_and_kwargs(text)[0].count("linear_attention")
    return int(4 * layers * math.prod(getattr(text, name, 0) for name in names))
