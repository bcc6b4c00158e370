"""What the INPUT of `immo society run` means."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from immo.episode import ImageRef, Problem
from immo.errors import UserError
from immo.images import open_image
from immo.runtime import Society
from immo.societies.hooks import hook

DEFAULT_QUESTION = "What does the picture show?"
TEXT_SUFFIXES = (".txt", ".md")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    problem: Problem
    reference: str | None = None


def read_cases(society: Society, text: str, given: Problem, reference: str | None) -> list[Case]:
    """`given` holds what the options said. In a folder, NAME.txt is the reference for the image NAME.*."""
    if not text.strip():
        raise UserError("INPUT is empty. Give a text, a text file, an image or a folder of images.")
    reference = None if reference is None else _text_or_file(reference)
    if read_input := hook(society, "read_input"):
        return [Case("0", read_input(text, given), reference)]

    # os.path, since it takes a text that is too long or odd to be a path for what it is.
    path = os.path.expanduser(text)  # noqa: PTH111
    if os.path.isdir(path) and (photos := _photos_in(Path(path))):  # noqa: PTH112
        if reference is not None:
            raise UserError("--reference is for one input. In a folder, put NAME.txt beside each image.")
        return [Case(p.name, _about(p, society, given), _beside(p)) for p in photos]
    if _looks_like_a_path(text, IMAGE_SUFFIXES) or (
        os.path.isfile(path) and Path(path).suffix.lower() not in TEXT_SUFFIXES  # noqa: PTH113
    ):
        return [Case(Path(path).name, _about(Path(path), society, given), reference)]
    if os.path.isdir(path) and os.sep in text:  # noqa: PTH112
        raise UserError(f"{text} holds no image. Give a folder of {', '.join(IMAGE_SUFFIXES)} files.")
    if given.question:
        raise UserError(f"--question goes with an image, and {text!r} is none. Check the path.")
    return [Case("0", replace(given, question=_text_or_file(text)), reference)]


def _about(photo: Path, society: Society, given: Problem) -> Problem:
    if not photo.is_file():
        raise UserError(f"There is no image {photo}. Check the path.")
    image = ImageRef(str(photo.absolute()))
    try:
        open_image(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{photo} cannot be read as an image. Give a JPEG or PNG file.") from error
    question = given.question or hook(society, "QUESTION") or DEFAULT_QUESTION
    return replace(given, question=question, image=image)


def _photos_in(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [p for p in paths if p.suffix.lower() in IMAGE_SUFFIXES and not p.name.startswith(".")]


def _beside(photo: Path) -> str | None:
    article = photo.with_suffix(".txt")
    return _read(article) if article.is_file() else None


def _looks_like_a_path(text: str, suffixes: tuple[str, ...]) -> bool:
    """A sentence such as "Write a README.md" is no path, unless such a file exists."""
    is_one = len(text.split()) == 1 or os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113
    return text.lower().endswith(suffixes) and is_one


def _text_or_file(text: str) -> str:
    return _read(Path(text).expanduser()) if _looks_like_a_path(text, TEXT_SUFFIXES) else text


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
