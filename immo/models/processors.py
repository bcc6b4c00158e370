"""Loading a model's tokenizer, or its processor, with or without torchvision."""

from contextlib import suppress
from typing import Any

import transformers as hf
from transformers import processing_utils
from transformers.utils import is_torchvision_available
from transformers.video_processing_utils import VideoProcessorMixin

from immo.utils.errors import UserError


class UnusedVideoProcessor(VideoProcessorMixin):  # type: ignore[misc]
    """Many processors insist on a video processor, though no video is read. Real ones need torchvision."""

    def __init__(self, saved: dict[str, Any]) -> None:
        super().__init__()
        self._saved = saved
        # Without torchvision, transformers cannot find the class that it checks this argument against.
        processing_utils.transformers_module.VideoProcessorMixin = VideoProcessorMixin

    def to_dict(self) -> dict[str, Any]:
        """The real one's settings, so that a saved processor is whole."""
        return self._saved


def load_processor(source: str, sees_images: bool, trust_remote_code: bool) -> Any:
    if not sees_images:
        return hf.AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    try:
        processor = hf.AutoProcessor.from_pretrained(source, trust_remote_code=trust_remote_code)
    except ImportError:
        if is_torchvision_available():
            raise
        saved: dict[str, Any] = {}
        with suppress(OSError):  # Then torchvision is wanted for something else, and the next load says so.
            saved = VideoProcessorMixin.get_video_processor_dict(source)[0]
        processor = hf.AutoProcessor.from_pretrained(
            source, trust_remote_code=trust_remote_code, video_processor=UnusedVideoProcessor(saved)
        )
        processor.tokenizer.init_kwargs.pop("video_processor", None)  # It would fail to save that.
    if not hasattr(processor, "tokenizer"):
        raise UserError(f"Cannot load {source}: it has no processor. Save that beside the model's weights.")
    return processor
