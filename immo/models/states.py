"""What a model keeps of the tokens that it has read, and so how it can be decoded."""

import inspect
from typing import Any, Literal

import torch
from transformers.cache_utils import DummyLayer, DynamicCache

from immo.models.families import Family, GeneralVlm
from immo.models.families.base import has_only_attention

States = Literal["uniform", "own", "none"]
"""uniform: keys and values of one shape in every layer, which can be cut at any prefix and shared.
own: whatever else the model puts in its cache. none: it has no cache, or keeps state outside it."""


@torch.no_grad()
def states_of(family: Family) -> States:
    """Found by trial, so that a model unknown to us is at worst slow."""
    if family.sees_images:
        return "own" if isinstance(family, GeneralVlm) else "uniform"
    model = family.model
    if "cache" not in inspect.signature(model.forward).parameters:
        return "none"
    if not model._supports_default_dynamic_cache():
        return "none"
    ids_1T, cache = torch.tensor([[1, 2]], device=family.device), DynamicCache(config=model.config)
    logits_1TV = model(input_ids=ids_1T, cache=cache, use_cache=True).logits
    if not all(map(_holds_state, cache.layers)):
        return "none"
    if not has_only_attention(family.text_config) or not _takes_positions_and_embeddings(model):
        return "own"
    cache = DynamicCache()
    embedded_1TV = model(inputs_embeds=family.embed(ids_1T, ()), cache=cache, use_cache=True).logits
    shapes = {
        getattr(states, "shape", None) for layer in cache.layers for states in (layer.keys, layer.values)
    }
    whole = len(cache.layers) == family.text_config.num_hidden_layers and len(shapes) == 1
    return "uniform" if whole and torch.allclose(logits_1TV, embedded_1TV, atol=1e-3, rtol=1e-3) else "own"


def _holds_state(layer: Any) -> bool:
    recurrent = [
        *getattr(layer, "conv_states", {}).values(),
        *getattr(layer, "recurrent_states", {}).values(),
    ]
    return isinstance(layer, DummyLayer) or any(map(torch.is_tensor, [getattr(layer, "keys", 0), *recurrent]))


def _takes_positions_and_embeddings(model: Any) -> bool:
    """Gemma 3n and Gemma 4 look up more by id in each layer, so embeddings alone will not do."""
    arguments = inspect.signature(model.forward).parameters.keys()
    by_id = "per_layer_inputs" in inspect.signature(model.get_decoder().forward).parameters
    return {"position_ids", "inputs_embeds"} <= arguments and not by_id
