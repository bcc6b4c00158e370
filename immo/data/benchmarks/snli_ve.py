"""SNLI-VE (Xie et al., 2019). The premise caption gives the label away, so it is never read."""

from collections import Counter
from collections.abc import Iterable

from immo.config.data import DataSettings
from immo.core.episode import Problem
from immo.data.benchmarks import sources
from immo.data.benchmarks.hub import hub_file
from immo.data.benchmarks.sources import Reading
from immo.data.example import Example
from immo.data.faults import BadRow, Faults
from immo.data.records import scan_records
from immo.utils.errors import UserError
from immo.utils.files import Record

SPLITS = ("train", "val", "test")
REPORTED = "test"
REPOSITORY = "HuggingFaceM4/SNLI-VE"
LABELS = ("entailment", "neutral", "contradiction")
# The legend stands apart, so that the question is one that a small vision model can answer.
QUESTION = 'Is it true that "{}"?'
LEGEND = "True is entailment, undecided is neutral, false is contradiction."

_GROUPS = {label: (label,) for label in LABELS}
_IMAGE_KEYS = ("Flickr30K_ID", "Flickr30kID", "Flikr30kID", "filename")
_IMAGE_FOLDERS = [
    f"{parent}{name}"
    for parent in ("Flickr30K/", "flickr30k/", "flickr30k_images/", "")
    for name in ("flickr30k_images", "flickr30k-images")
]
_FLICKR = "Flickr30k's images must be requested by hand, at https://shannon.cs.illinois.edu/DenotationGraph/."
_BY_HAND = (
    f"{_FLICKR} Unpack them as FOLDER/flickr30k_images and add --data FOLDER. The annotations, "
    f"snli_ve_train.jsonl, snli_ve_dev.jsonl and snli_ve_test.jsonl, go in FOLDER too; "
    f"if they are not there, they are fetched from {REPOSITORY} on the Hub."
)


def read(settings: DataSettings, split: str) -> Reading:
    places = sources.folders(settings, "snlive")
    images = sources.images_folder(settings) or sources.first_existing(places, *_IMAGE_FOLDERS)
    name = f"snli_ve_{'dev' if split == 'val' else split}.jsonl"
    records: Iterable[tuple[str, Record | BadRow]] | None
    revision = None
    if file := sources.first_existing(places, name):
        records = scan_records(file, "utf-8-sig")
    elif (records := sources.parquet_records(settings, "snlive", split)) is None:
        if images is None:
            raise UserError(f"SNLI-VE is not in {settings.path}. {_BY_HAND}" if places else _BY_HAND)
        fetched = hub_file(REPOSITORY, name, _BY_HAND, settings.revision)
        records, revision = scan_records(fetched, "utf-8-sig"), fetched.parent.name

    images = images or (file.parent if file else places[0]) / "flickr30k_images"
    find = sources.image_finder(images)
    seen: Counter[str] = Counter()

    def example_of(record: Record) -> Example | None:
        label = record["gold_label"] if "gold_label" in record else record["label"]
        if label in ("-", -1):
            return None
        if isinstance(label, int):
            label = sources.choice_at(LABELS, label)
        if label not in LABELS:
            raise BadRow(f"the label {label!r} is not one of {', '.join(LABELS)}")
        hypothesis = record["hypothesis"] if "hypothesis" in record else record["sentence2"]
        id = record.get("pairID") or f"{split}-{len(seen)}"
        seen[id] += 1
        image = find(record.get("image") or _file_name(record))
        return Example(
            id if seen[id] == 1 else f"{id}~{seen[id]}",
            Problem(QUESTION.format(hypothesis), LABELS, hint=LEGEND, image=image),
            _GROUPS[label][0],
            groups=_GROUPS[label],
        )

    reading = Reading(Faults(str(file or f"SNLI-VE's {split} split")), f"{_FLICKR} Unpack them as {images}.")
    reading.revision = revision
    return reading.convert(records, example_of)


def _file_name(record: Record) -> str:
    for key in _IMAGE_KEYS:
        if key in record:
            return f"{str(record[key]).removesuffix('.jpg')}.jpg"
    raise KeyError(_IMAGE_KEYS[0])
