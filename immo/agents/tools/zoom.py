from typing import Annotated

from PIL import Image
from pydantic import Field

from immo.core.episode import ImageRef
from immo.core.images import open_image

Percent = Annotated[float, Field(ge=0, le=100)]


def zoom(image: ImageRef, left: Percent, top: Percent, right: Percent, bottom: Percent) -> Image.Image:
    """Look closer at a part of the whole picture. Its edges are in percent: 0, 0, 50, 50 is the top left."""
    if left >= right or top >= bottom:
        raise ValueError("left must be less than right, and top less than bottom.")
    picture = open_image(image)
    x, y = int(picture.width * left / 100), int(picture.height * top / 100)
    end_x, end_y = round(picture.width * right / 100), round(picture.height * bottom / 100)
    return picture.crop((x, y, max(end_x, x + 1), max(end_y, y + 1)))
