"""All that differs between model families."""

from typing import Any

import transformers as hf

from immo.models.families.base import EncoderDecoder, Family, has_only_attention, rope_limit
from immo.models.families.blip import Blip2Opt, Blip2T5, BlipVqa
from immo.models.families.chat_vlm import Llava, SmolVlm
from immo.models.families.general import GeneralVlm
from immo.utils.errors import UserError

__all__ = ["EncoderDecoder", "Family", "GeneralVlm", "family_of"]

_VISION: dict[str, type[Family]] = {"idefics3": SmolVlm, "smolvlm": SmolVlm, "blip": BlipVqa}


def family_of(config: Any) -> type[Family]:
    if config.model_type == "blip-2":
        return Blip2Opt if config.use_decoder_only_language_model else Blip2T5
    if config.model_type in _VISION:
        return _VISION[config.model_type]
    # Pixtral is also shipped as a LLaVA, but its images vary in size.
    classic = config.model_type == "llava" and config.vision_config.model_type != "pixtral"
    if classic and has_only_attention(config.text_config) and rope_limit(config.text_config) is None:
        return Llava
    if _sees_images(config):
        return GeneralVlm
    if config.is_encoder_decoder:
        raise UserError(
            f"Text models of type {config.model_type}, with an encoder and a decoder, cannot run locally. "
            "Use a causal language model, or serve this one and give the member an `endpoint`."
        )
    if _fills_in_masks(config):
        raise UserError(
            f"Models of type {config.model_type} fill in masked words, and do not write from left to right. "
            "Name a causal language model."
        )
    return Family


def _fills_in_masks(config: Any) -> bool:
    """AutoModelForCausalLM loads these too, but their scores would not be those of what they sampled."""
    masked = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return masked or config.model_type == "xlnet"


def _sees_images(config: Any) -> bool:
    if GeneralVlm.loader in (getattr(config, "auto_map", None) or ()):
        return True
    known = hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return bool(known and "image" in known.input_modalities and getattr(config, "vision_config", True))
