"""Errors and notices about columns that are missing or not read."""

from pathlib import Path

from immo.config.data import DataSettings
from immo.tasks.faults import quoted
from immo.tasks.own.columns import Layout, has_column, is_image_id
from immo.tasks.own.image_cells import embeds_image, names_image
from immo.tasks.own.tables import Row, no_columns
from immo.utils.errors import UserError, unknown
from immo.utils.terminal import say


def refuse_unread_images(row: Row, layout: Layout, has_image: bool, path: Path) -> None:
    for at in layout.unread:
        name, cell = row.header[at], row.cells[at]
        is_id = not layout.image_columns and cell not in (None, "") and is_image_id(name)
        # Beside an image, a path or an id is most often that image's own.
        if embeds_image(cell) or (not has_image and (is_id or names_image(cell))):
            raise UserError(
                f"In {path}, {row.where}, the column {quoted(name)} has an image that no model would see. "
                f"Name the column to read with --set data.columns.image={name} (data.images is the folder "
                "of its files), or do without images with --set data.columns.image=null."
            )


def check_columns(layouts: dict[tuple[str, ...], Layout], path: Path, settings: DataSettings) -> None:
    names = list(dict.fromkeys(name for header in layouts for name in header if name))
    for column in settings.columns:
        for name in settings.column_names(column):
            if names and not has_column(names, name):
                raise UserError(f"data.columns.{column}: {unknown(f'column of {path}', name, names)}")
    if layouts and not any(
        "question" in layout.columns or layout.image_columns for layout in layouts.values()
    ):
        raise no_columns(path, names)


def report_unread(layouts: dict[tuple[str, ...], Layout], path: Path, *, read_other_answer: bool) -> None:
    unread = dict.fromkeys(
        header[at]
        for header, layout in layouts.items()
        for at in layout.unread
        if not (read_other_answer and at == layout.other_answer)
    )
    if unread:
        names = ", ".join(list(unread)[:20])
        say(
            f"Columns of {path} that only rewards see, and are otherwise not read (see data.columns): {names}"
        )
