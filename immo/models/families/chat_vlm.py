from collections.abc import Sequence
from functools import cached_property
from typing import Any

from PIL import Image
from torch import Tensor

from immo.core.episode import Message
from immo.models.families.base import Family
from immo.utils.errors import UserError


class _ChatVlm(Family):
    loader = "AutoModelForImageTextToText"

    @property
    def image_text(self) -> str:
        """What stands in the prompt for one image."""
        return str(self.processor.image_token) * int(self.model.config.image_seq_length)

    def render(self, messages: Sequence[Message], has_image: bool) -> str:
        if self.chat_format != "template" and has_image:
            messages = [*messages[:-1], Message("user", f"{self.processor.image_token}\n{messages[-1].text}")]
        return super().render(messages, has_image).replace(str(self.processor.image_token), self.image_text)

    def _apply_template(self, messages: Sequence[Message], has_image: bool) -> str:
        chat: list[dict[str, Any]] = [
            {"role": message.speaker, "content": [{"type": "text", "text": message.text}]}
            for message in messages
        ]
        if has_image:
            next(entry for entry in chat if entry["role"] == "user")["content"].insert(0, {"type": "image"})
        template = self.processor.chat_template
        return str(
            self.tokenizer.apply_chat_template(
                chat, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        )


class SmolVlm(_ChatVlm):
    """One view of the whole image. Splitting it into tiles would cost up to 17 times as much."""

    vision_modules = ("model.vision_model", "model.connector")

    @cached_property
    def side(self) -> int:
        vision = self.model.config.vision_config
        side, unit = self.settings.image_size or vision.image_size, self._pixels_per_token
        if side % unit:
            raise UserError(f"image_size must be a multiple of {unit} for {self.settings.label}.")
        return int(side)

    @property
    def _pixels_per_token(self) -> int:
        return int(self.model.config.vision_config.patch_size * self.model.config.scale_factor)

    @property
    def image_text(self) -> str:
        border, count = self.processor.fake_image_token, (self.side // self._pixels_per_token) ** 2
        return f"{border}<global-img>{str(self.processor.image_token) * count}{border}"

    def pixels(self, picture: Image.Image) -> Tensor:
        values: Tensor = self.processor.image_processor(
            [picture],
            do_image_splitting=False,
            max_image_size={"longest_edge": self.side},
            return_tensors="pt",
        ).pixel_values
        return values[0]


class Llava(_ChatVlm):
    vision_modules = ("model.vision_tower", "model.multi_modal_projector")

    def frame(self, ids: list[int], has_image: bool) -> list[int]:
        before = self._special_tokens[0]
        return ids if ids[: len(before)] == before else before + ids

    def pixels(self, picture: Image.Image) -> Tensor:
        if self.settings.image_size not in (None, self.model.config.vision_config.image_size):
            raise UserError("LLaVA reads images of one size only. Remove image_size from this member.")
        return super().pixels(picture)
