"""All that differs between model families."""

from typing import Any

from immo.models.families.base import EncoderDecoder, Family
from immo.models.families.blip import Blip2Opt, Blip2T5, BlipVqa
from immo.models.families.chat_vlm import Llava, SmolVlm
from immo.utils.errors import UserError

__all__ = ["EncoderDecoder", "Family", "family_of"]

_VISION: dict[str, type[Family]] = {"idefics3": SmolVlm, "smolvlm": SmolVlm, "llava": Llava, "blip": BlipVqa}


def family_of(config: Any) -> type[Family]:
    if config.model_type == "blip-2":
        return Blip2Opt if config.use_decoder_only_language_model else Blip2T5
    if config.model_type in _VISION:
        return _VISION[config.model_type]
    if config.is_encoder_decoder:
        raise UserError(
            f"Models of type {config.model_type} cannot run locally. Use a causal language model, BLIP-2, "
            "BLIP VQA, SmolVLM or LLaVA, or serve this one and give the member an `endpoint`."
        )
    return Family
