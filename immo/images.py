"""Reading and keeping images."""

import hashlib
import io
from pathlib import Path

from PIL import Image, ImageOps

from immo.episode import ImageRef
from immo.runs.files import write_atomically


def open_image(image: ImageRef) -> Image.Image:
    """The picture as a person sees it, in RGB."""
    return ImageOps.exif_transpose(Image.open(io.BytesIO(image.read()))).convert("RGB")


def image_digest(image: ImageRef) -> str:
    return hashlib.sha256(image.read()).hexdigest()


def image_on_disk(image: ImageRef, folder: Path) -> Path:
    """The image's own file, or else a copy in `folder`, named by its content."""
    if image.fetch is None:
        return Path(image.source).absolute()
    content = image.read()
    suffix = (Image.open(io.BytesIO(content)).format or "img").lower()
    path = folder / f"{hashlib.sha256(content).hexdigest()[:24]}.{suffix}"
    if not path.exists():
        write_atomically(path, content)
    return path
