"""Where a benchmark's files are, and what was read from them."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from immo.config.data import DataSettings
from immo.core.episode import ImageRef
from immo.data.arrow import ArrowRows
from immo.data.example import Example
from immo.data.faults import BadRow, Faults
from immo.data.splits import SPLITS, split_name
from immo.utils.errors import UserError
from immo.utils.files import Record
from immo.utils.text_files import open_text

_SHARD = re.compile(r"-\d+-of-(\d+)")


@dataclass
class Reading:
    """`images_help` says where to get the images. `unscored` counts rows that the benchmark leaves out."""

    faults: Faults
    images_help: str = ""
    examples: list[Example] = field(default_factory=list)
    unscored: int = 0
    has_ids: bool = True
    revision: str | None = None

    def convert(
        self, records: Iterable[tuple[str, Record | BadRow]], example_of: Callable[[Record], Example | None]
    ) -> "Reading":
        for position, (where, record) in enumerate(records):
            try:
                if isinstance(record, BadRow):
                    raise record
                example = example_of(record)
            except KeyError as error:
                self.faults.add(position, where, f"no {error}")
            except (BadRow, TypeError, ValueError, AttributeError, SyntaxError) as error:
                self.faults.add(position, where, error)
            else:
                if example is None:
                    self.unscored += 1
                else:
                    self.examples.append(example)
        return self


def folders(settings: DataSettings, name: str) -> list[Path]:
    """`--data`, and the folders in it that are named after the benchmark or `data`; the deepest first."""
    if settings.path is None:
        return []
    root = Path(settings.path).expanduser().absolute()
    if not root.exists():
        raise UserError(f"--data {settings.path} does not exist. Give the benchmark's folder.")
    level = [root if root.is_dir() else root.parent]
    found = list(level)
    for _ in range(3):
        children = [folder / child for folder in level for child in sorted(_subfolders(folder))]
        named = [child for child in children if name in re.sub("[^a-z]", "", child.name.lower())]
        level = named or [child for child in children if child.name == "data"]
        found = level + found
    return found


def _subfolders(folder: Path) -> list[str]:
    return next(os.walk(folder), ("", [], []))[1]


def first_existing(places: Iterable[Path], *names: str) -> Path | None:
    return next((path for place in places for name in names if (path := place / name).exists()), None)


def parquet_records(settings: DataSettings, name: str, split: str) -> Iterator[tuple[str, Record]] | None:
    """The split's rows from files named as on the Hub; None if there are no such files."""
    given = Path(settings.path or "").expanduser()
    if given.suffix == ".parquet" and _split_of(given) in (split, None):
        files = [given]
    else:
        candidates = (_parquet_files(folder, split) for folder in folders(settings, name))
        files = next(filter(None, candidates), [])
        if files and (shard := _SHARD.search(files[0].name)) and int(shard[1]) != len(files):
            raise UserError(
                f"{files[0].parent} has {len(files)} Parquet file(s) of the {split} split, "
                f"which comes in {int(shard[1])}. Download it again, into an empty folder."
            )
    if not files:
        return None
    return (
        (f"{file.name}, row {n}", record)
        for file in files
        for n, record in enumerate(ArrowRows(file, file.name), 1)
    )


def _parquet_files(folder: Path, split: str) -> list[Path]:
    nested = [folder / child for child in _subfolders(folder) if split_name(child) == split]
    return sorted(
        file for place in (folder, *nested) for file in place.glob("*.parquet") if _split_of(file) == split
    )


def _split_of(file: Path) -> str | None:
    words = [*re.split("[^a-z]+", file.stem.lower()), file.parent.name]
    return next((name for name in map(split_name, words) if name in SPLITS), None)


def read_document(path: Path, kind: type) -> Any:
    with open_text(path, "utf-8-sig") as file:
        try:
            document = json.load(file)
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(document, kind):
        raise UserError(f"{path} is not in the benchmark's official format. Download it again.")
    return document


def image_finder(folder: Path) -> Callable[[str | ImageRef | None], ImageRef | None]:
    """One reference for each image, however many problems share it."""

    @cache
    def find(image: str | ImageRef | None) -> ImageRef | None:
        return ImageRef(str(folder / image)) if isinstance(image, str) else image

    return find


def images_folder(settings: DataSettings) -> Path | None:
    return Path(settings.images).expanduser().absolute() if settings.images else None


def choice_at(choices: tuple[str, ...], index: Any) -> str:
    if not isinstance(index, int) or not 0 <= index < len(choices):
        raise BadRow(f"the answer {index!r} is not the index of a choice")
    return choices[index]
