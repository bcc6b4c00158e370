"""Finding users' images: those that a table names, and those in folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from immo.config.data import DataSettings
from immo.core.episode import ImageRef
from immo.core.images import SUFFIXES, check_image
from immo.tasks.faults import BadRow, quoted
from immo.tasks.own.tables import Row, is_table
from immo.tasks.splits import SPLITS, split_name
from immo.utils.errors import UserError
from immo.utils.terminal import say
from immo.utils.text_files import normalize_text

_HEADER = ("id", "image", "answer", "split")
# These become bad rows, so that nobody's photos are left out in silence.
_UNREADABLE_PHOTOS = {".dng", ".cr2", ".nef", ".arw"}
_NAMES_TRIED = 20
_ADDRESS = re.compile(r"[a-z][a-z0-9]+://|data:", re.IGNORECASE)


class Photos:
    """Looks for each image once, as Windows and macOS would: either slash, and any letter case."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve() if ".." in root.parts else root.absolute()
        self._names: dict[str, str] = {}
        self._found: dict[str, tuple[ImageRef, str] | BadRow] = {}
        self._listing = cache(_names_by_folded_name)

    def find(self, cell: str | ImageRef) -> tuple[ImageRef, str]:
        """The image, and a name for it that stays the same when its folder is moved."""
        key = cell if isinstance(cell, str) else cell.source
        if key not in self._found:
            try:
                image, name = self._locate(cell) if isinstance(cell, str) else (cell, key.rpartition("#")[2])
                check_image(image)
                self._found[key] = image, name
            except UserError as error:
                self._found[key] = BadRow(str(error).replace("The image", "the image", 1).rstrip("."))
        found = self._found[key]
        if isinstance(found, BadRow):
            raise BadRow(str(found))
        return found

    def has(self, written: str) -> bool:
        try:
            self._locate(written)
        except BadRow:
            return False
        return True

    def _locate(self, written: str) -> tuple[ImageRef, str]:
        if _ADDRESS.match(written):
            raise BadRow(f"the image {quoted(written)} is an address; download it and give its path")
        # Windows' "Copy as path" adds the quotes.
        given = Path(os.path.expanduser(written.strip('"').replace("\\", "/")))  # noqa: PTH111
        path = self._root / given
        found = path if os.path.isfile(path) else self._in_any_case(path)  # noqa: PTH113
        if found is None:  # An id such as TextVQA's, which is the file's name without its suffix.
            named = (f"{path}{suffix}" for suffix in (".jpg", ".png", ".jpeg"))
            found = next(map(Path, filter(os.path.isfile, named)), None)
        if found is None:
            raise BadRow(f"the image {quoted(written)} is missing from {self._root} (see data.images)")
        source = os.path.normpath(found)
        name = source.removeprefix(f"{self._root}{os.sep}")
        if name == source and not given.is_absolute():  # Such as ../images/1.jpg, which moves with the table.
            name = os.path.relpath(source, self._root)
        if ".." in written and not os.path.isfile(source):  # noqa: PTH113
            source = os.path.realpath(found)
        return ImageRef(source), self._names.setdefault(source, name)

    def _in_any_case(self, path: Path) -> Path | None:
        folder = Path(path.anchor)
        for part in path.parts[1:]:
            names = [part] if os.path.exists(folder / part) else self._listing(folder)[_folded(part)]  # noqa: PTH110
            if len(names) != 1:
                return None
            folder /= names[0]
        return folder


def folder_of_images(table: Path, root: Path, names: Sequence[str], settings: DataSettings) -> Path:
    """`root`, if it holds any of the images that a table names, or else the one folder in it that does."""
    names = [name for name in dict.fromkeys(names) if not _ADDRESS.match(name)]
    if not names or any(map(Photos(root).has, names)):
        return root
    tried = names[:: len(names) // _NAMES_TRIED + 1]
    beside = [] if settings.images else sorted(next(os.walk(root), ("", [], []))[1])
    found = [root / name for name in beside if any(map(Photos(root / name).has, tried))]
    if len(found) == 1:
        say(f"The images of {table} are read from {found[0]}.")
        return found[0]
    cure = "Name their folder with --set data.images=FOLDER, or write each path with its folder."
    if found:
        raise UserError(f"Several folders hold images that {table} names: {found[0]}, {found[1]}. {cure}")
    if len(names) > 1 and not settings.skip_bad_rows:
        raise UserError(
            f"All {len(names):,} images of {table}, such as {quoted(names[0])}, "
            f"are missing from {root.absolute()}. {cure}"
        )
    return root


def _names_by_folded_name(folder: Path) -> dict[str, list[str]]:
    _, folders, files = next(os.walk(folder), ("", [], []))
    names = defaultdict(list)
    for name in folders + files:
        names[_folded(name)].append(name)
    return names


def folder_rows(folder: Path, settings: DataSettings) -> Iterator[Row]:
    """[SPLIT/][CLASS/]...photo. A photo outside any class folder has no answer."""
    photos = _photos_in(folder)
    tops = {split_name(parts[0]) for parts in photos if len(parts) > 1}
    splits = tops.intersection(SPLITS)
    by_split = len(splits) > 1 or (bool(splits) and splits == tops)  # Beside bus and car, train is a class.
    labels = [parts[by_split] if len(parts) > by_split + 1 else "" for parts in photos]
    # Folders that name none of the given choices, or that have no sibling, are just folders.
    choices = {_folded(choice) for choice in settings.choices}
    names = {_folded(label) for label in labels if label}
    labelled = bool(names & choices) if choices else len(names) > 1
    if names and not labelled:
        notice = f"The folders in {folder} are not taken for classes, so its photos have no answers."
        say(f"{notice} {_table_in(folder)}".strip())
    for parts, label in zip(photos, labels, strict=True):
        name = "/".join(parts)
        yield Row(name, _HEADER, (name, name, label if labelled else "", parts[0] if by_split else ""))


def unlabelled_rows(folder: Path) -> Iterator[Row]:
    """Every photo below the folder. The names of its subfolders mean nothing."""
    for name in map("/".join, _photos_in(folder)):
        yield Row(name, _HEADER, (name, name, "", ""))


def _photos_in(folder: Path) -> list[tuple[str, ...]]:
    photos = [photo.relative_to(folder).parts for photo in _photos_below(folder, set())]
    if not photos:
        cure = _table_in(folder) or "Give a table, or a folder of photos."
        raise UserError(f"{folder} holds no images. {cure}")
    return photos


def _table_in(folder: Path) -> str:
    tables = sorted(str(path) for path in folder.iterdir() if is_table(path))
    return f"Did you mean {tables[0]}?" if tables else ""


def _photos_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from error
    for path in paths:
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.suffix.lower() in SUFFIXES | _UNREADABLE_PHOTOS:
            yield path
        elif path.is_dir():
            yield from _photos_below(path, seen)


def _folded(name: str) -> str:
    return normalize_text(name).casefold()
