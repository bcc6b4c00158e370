"""What a stage would download, train and hold in memory, worked out from the models' configs alone."""

from typing import Any

import torch
import transformers as hf

from immo.config.members import MemberSettings
from immo.ensemble import Ensemble
from immo.ensemble.casting import members_of
from immo.models.building import build
from immo.models.families import family_of
from immo.models.loading import read_config
from immo.utils.files import Record

_GIB = 2**30
# The weight, its gradient and that gradient's flat copy, and Adam's two moments, all in float32.
_BYTES_PER_TRAINED = 20
_RUNTIME_GIB = 1.0


def footprint(ensemble: Ensemble, stage: str) -> Record:
    """Members rest side by side, but only one generates or trains at a time. The teacher works alone."""
    config = ensemble.config
    names = members_of(ensemble.setup, ensemble.society())
    if stage != "ppo" and not config.sft.dialogues and config.prep.teacher in ensemble:
        names.append(config.prep.teacher)
    local = {name: member for name in names if (member := ensemble.setup.resolve(name)[0]).is_local}
    settings = config.ppo if stage == "ppo" else config.sft
    members = {}
    for name, member in local.items():
        trains = stage != "prep" and name != config.prep.teacher and name in (settings.members or local)
        members[name] = _member(member, stage if trains else None, settings.micro_batch_tokens)
    teacher = [members[config.prep.teacher]] if config.prep.teacher in members else []
    society = [member for name, member in members.items() if name != config.prep.teacher]
    return {"members": members, "peak_gib": _RUNTIME_GIB + max(_peak(teacher), _peak(society))}


def _peak(members: list[Record]) -> float:
    resting = sum(m["weights_gib"] + m["training_gib"] + m["kv_kept_gib"] for m in members)
    working = (max(m["kv_cache_gib"] - m["kv_kept_gib"], m["activations_gib"]) for m in members)
    return float(resting + max(working, default=0))


def _member(member: MemberSettings, trained_in: str | None, micro_batch_tokens: int) -> Record:
    config = build(member.build, 0)[0].config if member.build else read_config(member.model or "", member)
    family, text = family_of(config), config.get_text_config()
    model = _without_weights(family.loader, config, member.trust_remote_code)
    # Sized for the GPU that a dry run plans for, wherever it is made.
    width = 4 if member.dtype == "float32" or (member.dtype == "auto" and member.lora is None) else 2

    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    language = {name: size for name, size in sizes.items() if not family.is_vision(name)}
    weights = width * sum(sizes.values())
    if member.quantize:
        linear = sum(model.get_submodule(path).weight.numel() for path in family.linear_layers(model))
        weights -= int((width - member.quantize / 8 - 1 / 64) * linear)

    trained = training = 0
    if trained_in and member.lora:
        layers = (model.get_submodule(path) for path in family.lora_targets(model, member.lora.targets))
        trained = sum(member.lora.rank * sum(layer.weight.shape) for layer in layers)
        training = (_BYTES_PER_TRAINED + 4 * (trained_in == "ppo")) * trained
    elif trained_in:
        trained = sum((sizes if member.train_vision else language).values())
        training = (_BYTES_PER_TRAINED - 4) * trained + weights * (trained_in == "ppo")

    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    head_width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    per_token = 2 * text.num_hidden_layers * heads * head_width * width
    longest = member.max_prompt_tokens + member.max_new_tokens
    # While a batch is put together, its states exist twice.
    kv_cache = 2 * member.batch_size * longest * per_token + member.kv_cache_mb * 2**20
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
        "kv_kept_gib": member.kv_cache_mb / 1024,
        "activations_gib": bool(trained_in) * max(micro_batch_tokens, longest) * per_trained_token / _GIB,
    }


def _without_weights(loader: str, config: Any, trust_remote_code: bool) -> Any:
    with torch.device("meta"):
        if loader.startswith("Auto"):
            return getattr(hf, loader).from_config(config, trust_remote_code=trust_remote_code)
        return getattr(hf, loader)(config)
