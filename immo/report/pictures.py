"""Small copies of a report's pictures, each stored once."""

import base64
import io

from immo.core.episode import ImageRef
from immo.core.images import open_image
from immo.evaluation.problems import content_of
from immo.utils.errors import UserError

_LARGEST_SIDE, _SMALLEST_SIDE, _LOSSLESS_SIDE = 384, 96, 96
_PIXELS_IN_ALL = 120_000_000


class PictureStore:
    def __init__(self) -> None:
        self._places: dict[ImageRef, int] = {}
        self._by_content: dict[str, tuple[int, ImageRef]] = {}

    def place(self, image: ImageRef) -> int:
        if image not in self._places:
            self._places[image], _ = self._by_content.setdefault(
                content_of(image), (len(self._by_content), image)
            )
        return self._places[image]

    def data_urls(self) -> list[str | None]:
        """By place; None for one that can no longer be read. The more there are, the smaller each is."""
        side = int((_PIXELS_IN_ALL / max(len(self._by_content), 1)) ** 0.5)
        side = max(_SMALLEST_SIDE, min(_LARGEST_SIDE, side))
        return [_data_url(image, side) for _, image in self._by_content.values()]


def _data_url(image: ImageRef, side: int) -> str | None:
    try:
        picture = open_image(image)
    except UserError:
        return None
    format = "png" if max(picture.size) <= _LOSSLESS_SIDE else "jpeg"
    picture.thumbnail((side, side))
    buffer = io.BytesIO()
    picture.save(buffer, format, quality=75, optimize=True)
    return f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
