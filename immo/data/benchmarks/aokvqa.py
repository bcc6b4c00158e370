"""A-OKVQA (Schwenk et al., ECCV 2022)."""

import ast
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from immo.config.data import DataSettings
from immo.core.episode import ImageRef, Problem
from immo.data.benchmarks import sources
from immo.data.benchmarks.hub import hub_records
from immo.data.benchmarks.sources import Reading
from immo.data.example import Example
from immo.data.faults import Faults
from immo.utils.errors import UserError
from immo.utils.files import Record

SPLITS = ("train", "val", "test")
REPORTED = "val"
REPOSITORY = "HuggingFaceM4/A-OKVQA"

_BY_HAND = (
    "Get the annotations and COCO 2017 as https://github.com/allenai/aokvqa describes, so that FOLDER holds "
    "aokvqa/aokvqa_v1p0_SPLIT.json and coco/SPLIT2017/. Or put the Parquet files of "
    f"{REPOSITORY} in FOLDER. Then add --data FOLDER."
)


def read(settings: DataSettings, split: str) -> Reading:
    reading = Reading(Faults(f"A-OKVQA's {split} split"), _BY_HAND)
    images = sources.images_folder(settings) or Path(settings.path or "")
    records: Iterable[tuple[str, Record]] | None
    if file := sources.first_existing(sources.folders(settings, "aokvqa"), f"aokvqa_v1p0_{split}.json"):
        images = _coco(file, f"{split}2017", settings)
        cure = f"Download COCO's {split}2017.zip (https://cocodataset.org) and unpack it as {images}."
        reading = Reading(Faults(str(file)), cure)
        records = ((f"record {n}", record) for n, record in enumerate(sources.read_document(file, list), 1))
    elif settings.path is None:
        records, reading.revision = hub_records(REPOSITORY, split, _BY_HAND, settings.revision)
    elif (records := sources.parquet_records(settings, "aokvqa", split)) is None:
        raise UserError(f"A-OKVQA's {split} split is not in {settings.path}. {_BY_HAND}")

    find = sources.image_finder(images)
    convert = _direct_answer if settings.direct_answer else _multiple_choice

    def example_of(record: Record) -> Example | None:
        return convert(record, find(record.get("image") or f"{int(record['image_id']):012}.jpg"))

    return reading.convert(records, example_of)


def _coco(annotations: Path, name: str, settings: DataSettings) -> Path:
    if given := sources.images_folder(settings):
        return given if given.name == name else given / name
    found = sources.first_existing(annotations.parents[:3], f"coco/{name}", name)
    coco = sources.first_existing(annotations.parents[:2], "coco") or annotations.parent / "coco"
    return found or coco / name


def _multiple_choice(record: Record, image: ImageRef | None) -> Example:
    choices, right = tuple(record["choices"]), record.get("correct_choice_idx")
    return Example(
        str(record["question_id"]),
        Problem(record["question"], choices, image=image),
        None if right in (None, -1) else sources.choice_at(choices, right),
        rationales=tuple(record.get("rationales") or ()),
        family=str(record.get("image_id", "")),
    )


def _direct_answer(record: Record, image: ImageRef | None) -> Example | None:
    """The official metric leaves out the questions that are marked as too difficult without choices."""
    if record.get("difficult_direct_answer"):
        return None
    answers = record.get("direct_answers") or ()
    if isinstance(answers, str):  # The Hub's copy holds the list as Python prints it.
        answers = ast.literal_eval(answers) or ()
    return Example(
        str(record["question_id"]),
        Problem(record["question"], image=image),
        Counter(answers).most_common(1)[0][0] if answers else None,
        rationales=tuple(record.get("rationales") or ()),
        family=str(record.get("image_id", "")),
        direct_answers=tuple(answers),
        exact_direct_answers=True,
    )
