"""From a task's name to the examples of one split."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from immo.config.data import DataSettings
from immo.tasks.benchmarks import BENCHMARKS
from immo.tasks.example import Example, Task
from immo.tasks.faults import quoted
from immo.tasks.own.hf_datasets import dataset_rows, open_dataset
from immo.tasks.own.photos import unlabelled_rows
from immo.tasks.own.reading import read_examples, read_own
from immo.tasks.splits import ALL, SPLITS, family_of, hold_out, sample, split_name
from immo.utils.errors import UserError, unknown
from immo.utils.terminal import say

SHAPES = ("shapes", "shapes-source")
BUILT_IN = (*BENCHMARKS, *SHAPES)


def load_task(
    name: str,
    settings: DataSettings,
    split: str | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    trained: bool = False,
    need_images: bool = True,
) -> Task:
    """One split of a built-in task, a Hub data set, or a file or folder. `seed` draws the `limit` rows.

    split: None is the split to report on. That is all of a user's file that has no splits of its own,
        unless the weights were `trained` on it; then it is the share that training held out.
    need_images: without it, a benchmark's missing images are only remarked on.
    """
    split = split and split_name(split)
    if known := built_in_name(name):
        task = _built_in(known, settings, split, need_images)
    elif (tables := open_dataset(name)) and tables.keys() != {"train"}:
        task = _dataset_split(name, tables, settings, split)
    else:
        task = _own_split(_own(name, tables, settings), settings, split, trained)
    return replace(task, examples=sample(task.examples, limit, seed), size=len(task.examples))


def load_for_training(name: str, settings: DataSettings, need_answers: bool = True) -> tuple[Task, Task]:
    """What to train on and what to validate on. Neither shares a row with the reported split."""
    if known := built_in_name(name):
        train = load_task(known, settings, "train")
        val = load_task(known, settings, "val") if _reported(known) != "val" else None
    elif (tables := open_dataset(name)) and tables.keys() != {"train"}:
        train = _dataset_split(name, tables, settings, "train")
        val = _dataset_split(name, tables, settings, "val") if {"val", "test"} <= tables.keys() else None
    else:
        whole = _own(name, tables, settings)
        train = _own_split(whole, settings, "train")
        blank = sum(example.answer is None for example in whole.examples)
        if not need_answers and not _has_splits(whole) and 0 < blank < len(whole.examples):
            say(f"{name}: {blank:,} row(s) without an answer are left out. To use them, add a split column.")
        # Without a test split, a file's val split is the one that is reported.
        val = (
            _own_split(whole, settings, "val") if {"val", "test"} <= _splits(whole, settings).keys() else None
        )
    train = _answered(train, settings, need_answers)
    if val is None:
        held, rest = hold_out(train.examples, [settings.val_share], settings.split_seed, family_of)
        if not held:
            raise _too_small(name)
        return _part(train, "train", rest), _part(train, "val", held)
    return train, _answered(val, settings, need_answers)


def load_unlabelled(path: Path, settings: DataSettings, limit: int | None = None) -> Task:
    """All of a file or folder that is to be answered. A folder's subfolders are not classes."""
    # Path drops the ./ that tells a folder from the built-in task of its name.
    name = f"./{path}" if built_in_name(str(path)) else str(path)
    if not (folder := path.expanduser()).is_dir() or open_dataset(name):
        return load_task(name, settings, ALL, limit=limit, seed=settings.split_seed)
    examples, skipped = read_examples(unlabelled_rows(folder), folder, folder, settings)
    return Task(name, ALL, sample(examples, limit, settings.split_seed), len(examples), skipped)


def built_in_name(name: str) -> str | None:
    """A built-in task in any usual spelling. Write ./shapes for a folder of that name."""
    letters = re.sub("[-_ ]", "", name.lower())
    return next((known for known in BUILT_IN if known.replace("-", "") == letters), None)


def _reported(name: str) -> str:
    return str(BENCHMARKS[name].REPORTED) if name in BENCHMARKS else "test"


def _built_in(name: str, settings: DataSettings, split: str | None, need_images: bool) -> Task:
    split = split or _reported(name)
    splits = BENCHMARKS[name].SPLITS if name in BENCHMARKS else SPLITS
    if split not in splits:
        raise UserError(f"{name}: {unknown('split', split, splits)}")
    if name in SHAPES:
        return Task(name, split, import_module("immo.tasks.shapes").examples(name, split))

    reading = BENCHMARKS[name].read(settings, split)
    reading.faults.settle(settings.skip_bad_rows)
    examples: list[Example] = reading.examples
    files = {image.source for example in examples for image in example.problem.images if not image.fetch}
    if missing := {file for file in files if not os.path.isfile(file)}:  # noqa: PTH113
        notice = f"{name} {split} lacks {len(missing):,} of {len(files):,} images, such as {min(missing)}."
        if settings.skip_bad_rows and len(missing) < len(files):
            say(f"{notice} Their problems are skipped.")
            examples = [e for e in examples if not any(image.source in missing for image in e.problem.images)]
        elif need_images:
            raise UserError(
                f"{notice} {reading.images_help} If they are elsewhere, --set data.images=FOLDER."
            )
        else:
            say(f"{notice} {reading.images_help}")
    if not examples:
        raise UserError(f"{reading.faults.source} holds no problems. Download it again.")
    skipped = reading.unscored + len(reading.faults) + len(reading.examples) - len(examples)
    return Task(name, split, examples, skipped=skipped, has_ids=reading.has_ids)


def _dataset_split(name: str, tables: dict[str, Any], settings: DataSettings, split: str | None) -> Task:
    """Reads only the split that is asked for, since the others may be huge or have no answers."""
    only = next(iter(tables)) if len(tables) == 1 else "test"
    split = split or next((reported for reported in ("test", "val") if reported in tables), only)
    if split != ALL and split not in tables:
        raise UserError(f"{name} has no {split} split. It has: {', '.join([*tables, ALL])}.")
    return _read_dataset(name, split, tables if split == ALL else {split: tables[split]}, settings)


def _read_dataset(name: str, split: str, tables: dict[str, Any], settings: DataSettings) -> Task:
    path = Path(name).expanduser()
    images = Path(settings.images or (path if path.is_dir() else ""))
    examples, skipped = read_examples(dataset_rows(name, tables, settings), path, images, settings)
    return Task(name, split, examples, size=len(examples), skipped=skipped)


def _own(name: str, tables: dict[str, Any] | None, settings: DataSettings) -> Task:
    """All the rows of a file, a folder, or a data set that has only a train split."""
    if tables:
        return _read_dataset(name, ALL, {"": tables["train"]}, settings)
    path = Path(name).expanduser()
    if not name or not os.path.exists(path):  # noqa: PTH110
        if path.suffix or len(path.parts) > 1:
            raise UserError(f"The task {name} does not exist. Check its path.")
        raise UserError(
            f"{unknown('task', name, BUILT_IN)} Or give the path of your own file or folder, "
            "or a Hub data set as OWNER/NAME."
        )
    examples, skipped = read_own(path, settings)
    return Task(name, ALL, examples, skipped=skipped)


def _own_split(whole: Task, settings: DataSettings, split: str | None, trained: bool = False) -> Task:
    if split == ALL or (split is None and not trained and not _has_splits(whole)):
        return whole
    splits = _splits(whole, settings)
    split = split or ("val" if "val" in splits and "test" not in splits else "test")
    if split in splits:
        if _has_splits(whole):
            _remark_on_leaks(whole.name, splits)
        return _part(whole, split, splits[split])
    if split in SPLITS and not _has_splits(whole):
        raise _too_small(whole.name)
    raise UserError(f"{whole.name} has no {split} split. It has: {', '.join([*splits, ALL])}.")


def _has_splits(whole: Task) -> bool:
    return any(example.split in ("val", "test") for example in whole.examples)


def _splits(whole: Task, settings: DataSettings) -> dict[str, list[Example]]:
    if _has_splits(whole):
        splits = {name: [example for example in whole.examples if example.split == name] for name in SPLITS}
    else:
        # Rows without an answer can be neither learnt from nor scored.
        rows = [example for example in whole.examples if example.answer is not None] or whole.examples
        shares = [settings.test_share, settings.val_share]
        test, val, train = hold_out(rows, shares, settings.split_seed, family_of)
        splits = {"train": train, "val": val, "test": test}
    return {name: examples for name, examples in splits.items() if examples}


def _remark_on_leaks(name: str, splits: dict[str, list[Example]]) -> None:
    trained_on = {example.family for example in splits.get("train", ()) if example.problem.image}
    for split in ("val", "test"):
        if leaked := [example for example in splits.get(split, ()) if example.family in trained_on]:
            say(
                f"{name}: {len(leaked):,} {split} row(s), such as id {quoted(leaked[0].id)}, "
                "share an image or a group with train rows, which flatters the scores."
            )


def _answered(task: Task, settings: DataSettings, needed: bool) -> Task:
    blank = [example.id for example in task.examples if example.answer is None]
    if not needed and (len(blank) == len(task.examples) or not settings.skip_bad_rows):
        return _part(task, task.split, task.examples)
    if len(blank) == len(task.examples):
        raise UserError(
            f"{task.name} has no answers in its {task.split} split. Training needs them, "
            "unless it is PPO with rewards of your own (ppo.reward)."
        )
    if blank and not settings.skip_bad_rows:
        raise UserError(
            f"{task.name} has {len(blank):,} {task.split} row(s) without an answer: "
            f"ids {', '.join(blank[:20])}. "
            "Fill them in, or leave them out with --set data.skip_bad_rows=true."
        )
    answered = (
        [example for example in task.examples if example.answer is not None] if blank else task.examples
    )
    return replace(_part(task, task.split, answered), skipped=task.skipped + len(blank))


def _part(task: Task, split: str, examples: Sequence[Example]) -> Task:
    return replace(task, split=split, examples=examples, size=len(examples))


def _too_small(name: str) -> UserError:
    return UserError(
        f"{name} has too few different images or groups to hold some out. Add more, or add a split column."
    )
