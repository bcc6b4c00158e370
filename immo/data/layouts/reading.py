"""From a user's rows to examples. Each step settles one column, and all bad rows are reported at once."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

from immo.config.data import DataSettings
from immo.core.episode import Problem
from immo.data.example import Example, Task
from immo.data.faults import BadRow, Faults, quoted
from immo.data.layouts.choices import Choices, right_choices, split_cells
from immo.data.layouts.entries import Entry, read_entry, read_fields
from immo.data.layouts.known import TABLE, Layout, layout_of
from immo.data.layouts.photos import Located, find_images
from immo.data.layouts.rows import Columns, Source
from immo.data.layouts.unseen import refuse_unseen_media
from immo.data.splits import ALL, SPLITS, linked, split_name
from immo.utils.errors import UserError
from immo.utils.files import Record
from immo.utils.terminal import say

MAX_CHOICES = 2_000
_VOTES = 10


def read_task(name: str, source: Source, settings: DataSettings) -> Task:
    path, faults, layout = source.path, Faults(str(source.path)), layout_of(source.rows, settings.columns)
    entries = list(_entries(source._replace(rows=layout.link(source.rows)), layout, settings, faults))
    unused = len(source.rows) - len(faults) - len({entry.position for entry in entries})
    if "image" not in settings.columns:
        refuse_unseen_media(source, entries)
    images = find_images(source, entries, settings, faults)
    choices = split_cells([entry.choices for entry in entries], settings.choice_separator)
    has_choices = any(each.texts and not each.are_classes for each in choices)
    has_questions = has_choices or any(entry.question for entry in entries)
    are_photos = bool(entries) and not has_questions and not settings.shown
    if are_photos and not settings.question:
        raise UserError(f'{path} holds no questions. Give one for all its images with --question "TEXT".')
    unnamed = are_photos and not settings.choices and not any(each.texts for each in choices)
    classes = _labels(entries, faults) if unnamed else settings.choices
    shared = Choices(classes, classes * are_photos, are_classes=True, is_sure=unnamed)
    shared = next((each for each in choices if each.are_classes), shared)
    choices = [each if each.texts else shared for each in choices]
    keyed = [(entry.row.where, entry.answer, each) for entry, each in zip(entries, choices, strict=True)]
    answers = right_choices(keyed, settings.answer_format, faults.source)
    # VQA's ten annotators mostly agree, whereas a list of accepted answers has no repeats.
    lists = [entry.answers for entry in entries if len(entry.answers) > 1]
    are_votes = 2 * sum(len(each) == _VOTES > len(set(each)) for each in lists) > len(lists)

    examples = []
    columns = (_ids(entries, faults), images, choices, answers, _families(entries, images))
    for entry, id, found, offered, answer, family in zip(entries, *columns, strict=True):
        question = entry.question or settings.question or ""
        texts = offered.texts if all(offered.texts) else tuple(filter(None, offered.texts))
        for is_bad, fault in (
            (are_photos and not entry.images, "no image"),
            (
                not (question or settings.shown),
                "no question (--question gives one to the rows that have none)",
            ),
            (len(texts) == 1, "only one choice (several in a cell are split at | or data.choice_separator)"),
            (len(texts) > MAX_CHOICES, f"over the limit of {MAX_CHOICES:,} choices"),
            (texts and len(set(entry.answers)) > 1, "it has choices, so its answer must be one value"),
        ):
            if is_bad:
                entry.refuse(faults, fault)
        if texts and entry.answer and not answer:
            listed = quoted(" | ".join(texts))
            entry.refuse(faults, f"the answer {quoted(entry.answer)} is not among the choices {listed}")
        given = Counter(filter(None, [answer] if texts else entry.answers))
        votes = entry.answers if are_votes and given and len(entry.answers) == _VOTES and not texts else None
        pictures, cells = tuple(image for image, _ in found[: entry.shown]), _shown(entry, settings, faults)
        example = Example(
            id,
            Problem(question, texts, entry.hint, images=pictures, columns=cells),
            given.most_common(1)[0][0] if votes else next(iter(given), None),
            entry.rationales,
            groups=(answer,) if offered.are_classes and answer else (),
            direct_answers=votes,
            accepted=() if votes else tuple(given)[1:],
            family=family or entry.hint + question + "".join(f" {cell}" for cell in cells.values()),
            split=entry.row.split or split_name(entry.split),
            columns=Columns(cast(Record, entry.row.cells)),
            calls=entry.calls,
            tools=entry.tools,
        )
        examples.append((entry, example))

    faults.settle(settings.skip_bad_rows)
    if unused:
        say(f"{unused:,} row(s) of {path} are skipped, since it marks their replies as not to be learnt.")
    examples.sort(key=lambda pair: pair[0].row.draw)
    if not (good := [example for entry, example in examples if entry.position not in faults]):
        raise UserError(f"{path} holds no problems. It needs a question or an image on each row.")
    about = source.layout or ("labelled photos" if are_photos and layout is TABLE else layout.name)
    skipped, grouped = len(faults) + unused, any(entry.group for entry in entries)
    return Task(name, ALL, good, skipped=skipped, layout=about, share_read=source.share, is_grouped=grouped)


def _entries(source: Source, layout: Layout, settings: DataSettings, faults: Faults) -> Iterator[Entry]:
    for position, (row, fields) in enumerate(
        zip(source.rows, read_fields(source, layout, settings), strict=True), 1
    ):
        try:
            if isinstance(row.cells, BadRow):
                raise row.cells
            yield from [read_entry(position, row, each, settings) for each in layout.adapt(fields, row.cells)]
        except BadRow as fault:
            faults.add(position, row.where, fault)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            faults.add(position, row.where, f"it does not follow the layout of {layout.name} ({error!r})")


def _shown(entry: Entry, settings: DataSettings, faults: Faults) -> Record:
    """As JSON gives them back, so that a stored problem equals the one that was played."""
    cells = {name: cast(Record, entry.row.cells).get(name) for name in settings.shown}
    try:
        return dict(json.loads(json.dumps(cells))) if cells else {}
    except TypeError:
        entry.refuse(faults, "a cell of data.shown is not a text, a number, or a list or mapping of those")
        return {}


def _ids(entries: Sequence[Entry], faults: Faults) -> Iterator[str]:
    """Rows without an id are numbered, in a way that the given ids cannot clash with. Also checks splits."""
    numbered = "(row {})" if any(entry.id for entry in entries) else "{}"
    have_splits, first_with = any(entry.split for entry in entries), dict[str, Entry]()
    for entry in entries:
        id = (entry.id or entry.row.id or numbered.format(entry.position)) + entry.turn
        if (first := first_with.setdefault(id, entry)) is not entry:
            entry.refuse(
                faults, f"the id {quoted(id)} repeats that of {first.row.where} (see data.columns.id)"
            )
        if have_splits and split_name(entry.split) not in SPLITS:
            entry.refuse(
                faults, f"the split {quoted(entry.split)} is not train, val or test (data.columns.split)"
            )
        yield id


def _labels(entries: Sequence[Entry], faults: Faults) -> tuple[str, ...]:
    """The labels of all splits together, so that every split has the same choices."""
    counts = Counter(entry.answer for entry in entries if entry.answer)
    # Labels that differ only in case, width or a full stop are most likely one class, mistyped.
    plain = {label: unicodedata.normalize("NFKC", label).casefold().removesuffix(".") for label in counts}
    usual = {plain[label]: label for label, _ in reversed(counts.most_common())}
    if len(usual) == 1 or len(usual) > MAX_CHOICES:
        raise UserError(
            f"{faults.source} has {len(usual):,} different label(s), not 2 to {MAX_CHOICES:,}. Name the "
            "classes with --set data.choices=[ONE,OTHER], or for open answers put the question in a column."
        )
    for entry in entries:
        if (label := entry.answer) and (other := usual[plain[label]]) != label:
            entry.refuse(faults, f"the label {quoted(label)} is elsewhere {quoted(other)} (see data.choices)")
    return tuple(sorted(usual.values(), key=_natural_order))


def _natural_order(label: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", label.casefold())]


def _families(entries: Sequence[Entry], images: Sequence[Sequence[Located]]) -> Iterator[str]:
    """Rows that share a group or an image's name are of one family, and so is a conversation."""
    names = [[f"/{name}" for _, name in found] for found in images]
    links = [[entry.group, *own] if entry.group else own for entry, own in zip(entries, names, strict=True)]
    joined = linked(each for entry, each in zip(entries, links, strict=True) if entry.group or each[1:])
    for entry, each in zip(entries, links, strict=True):
        yield joined.get(each[0], each[0][1:]) if each else entry.family
