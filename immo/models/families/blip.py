from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from immo.config.members import MemberSettings
from immo.core.episode import Call
from immo.models.families.base import EncoderDecoder, Family
from immo.utils.errors import UserError


class _Blip(Family):
    chat_format = "plain"
    sees_images = True

    def frame(self, ids: list[int], images: int) -> list[int]:
        before, after = self._special_tokens
        return before + ids + after

    def pixels(self, picture: Image.Image) -> Tensor:
        side = self.settings.image_size or self.model.config.vision_config.image_size
        size = {"height": side, "width": side}
        values: Tensor = self.processor.image_processor(
            [picture], size=size, return_tensors="pt"
        ).pixel_values
        return values[0]


class Blip2Opt(_Blip):
    loader = "Blip2ForConditionalGeneration"
    vision_modules = ("vision_model", "qformer", "query_tokens", "language_projection")

    def __init__(self, model: Any, processor: Any, settings: MemberSettings) -> None:
        super().__init__(model, processor, settings)
        self.image_token_id = self.tokenizer.convert_tokens_to_ids("<image>")

    @property
    def language_model(self) -> Any:
        return self.model.language_model

    @cached_property
    def end_id(self) -> int:
        """With OPT, BLIP-2 was trained to end on a newline, which its config names."""
        return int(self.text_config.eos_token_id)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        # Adapters from immo 0.1.0 were taught the tokenizer's end token.
        return super().end_ids | {self.tokenizer.eos_token_id}

    @property
    def caption_prompt(self) -> str | None:
        # Pretrained BLIP-2 captions by continuing a phrase. One built from a config has no such habit.
        return "a photo of" if self.settings.model else None

    def render(self, call: Call, arguments: Mapping[str, Any]) -> str:
        forms = {"system": "{} ", "user": "Question: {} ", "assistant": "Answer: {} "}
        return "".join(forms[message.speaker].format(message.text) for message in call.messages) + "Answer:"

    def frame(self, ids: list[int], images: int) -> list[int]:
        # From the model: a processor without `num_query_tokens` leaves them out, and so the image.
        return [self.image_token_id or 0] * self.tokens_per_image * images + super().frame(ids, images)

    @property
    def tokens_per_image(self) -> int:
        return int(self.model.config.num_query_tokens)

    def encode_images(self, pixels_BCHW: Tensor) -> Tensor:
        resized = pixels_BCHW.shape[-1] != self.model.config.vision_config.image_size
        return torch.as_tensor(self.model.get_image_features(pixels_BCHW, resized).pooler_output)


class Blip2T5(Blip2Opt, EncoderDecoder):
    pass


class BlipVqa(_Blip, EncoderDecoder):
    """The first BLIP: it reads one bare question, and attends to the image in place of embedding it."""

    loader = "BlipForQuestionAnswering"
    vision_modules = ("vision_model",)
    caption_prompt = "What is in the picture?"

    def __init__(self, model: Any, processor: Any, settings: MemberSettings) -> None:
        super().__init__(model, processor, settings)
        # transformers hands this attention its mask under a name that it ignores, so it would read padding.
        for layer in model.text_decoder.bert.encoder.layer:
            layer.crossattention.self.register_forward_pre_hook(_mask_the_question, with_kwargs=True)

    @property
    def language_model(self) -> Any:
        return self.model.text_decoder

    @property
    def decoder_start_id(self) -> int:
        return int(self.text_config.bos_token_id)

    @cached_property
    def end_id(self) -> int:
        return int(self.text_config.sep_token_id)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        return frozenset({self.end_id})

    def render(self, call: Call, arguments: Mapping[str, Any]) -> str:
        if len(call.images) > 1:
            raise UserError(
                f"{call.role} is shown {len(call.images)} images, but BLIP VQA reads one at a time. "
                "Cast another vision model in that role."
            )
        return " ".join(message.text for message in call.messages)

    def encode_images(self, pixels_BCHW: Tensor) -> Tensor:
        resized = pixels_BCHW.shape[-1] != self.model.config.vision_config.image_size
        return torch.as_tensor(self.model.vision_model(pixels_BCHW, interpolate_pos_encoding=resized)[0])

    def encode(self, ids_BT: Tensor, mask_BT: Tensor, features: Sequence[Tensor | None]) -> Tensor:
        # Its encoder cannot do without an image, so a call that has none gets blank features.
        blank = torch.zeros(
            1, self.text_config.encoder_hidden_size, dtype=self.model.dtype, device=self.device
        )
        length = max((len(f) for f in features if f is not None), default=1)
        images_BSD = torch.stack([blank.expand(length, -1) if f is None else f for f in features])
        encoded = self.model.text_encoder(ids_BT, attention_mask=mask_BT, encoder_hidden_states=images_BSD)
        return torch.as_tensor(encoded[0])

    def decoder_inputs(self, ids_BT: Tensor, encoded_BSD: Tensor, mask_BS: Tensor) -> dict[str, Any]:
        return {"input_ids": ids_BT, "encoder_hidden_states": encoded_BSD, "encoder_attention_mask": mask_BS}


def _mask_the_question(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    mask = kwargs.get("encoder_attention_mask", kwargs.get("attention_mask"))
    return args, kwargs | {"encoder_attention_mask": mask}
