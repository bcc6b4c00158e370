"""Results, on standard output."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from immo.core.episode import Episode, Turn
from immo.utils.terminal import printable


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_text(text: str, style: str | None = None) -> None:
    _console().print(printable(text), style=style, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    _console().print(table)


def print_turn(turn: Turn) -> None:
    speaker = Text(printable(f"{turn.call.role} ({turn.call.kind}): "), "bold")
    _console().print(speaker + Text(printable(turn.text), "not bold"), soft_wrap=True)


def episode_document(episode: Episode) -> dict[str, Any]:
    turns = [
        {"member": turn.member, "text": turn.text, "role": turn.call.role, "kind": turn.call.kind}
        | ({"thought": turn.reply.thought} if turn.reply.thought else {})
        for turn in episode.turns
    ]
    return {"answer": episode.answer, "turns": turns, "notes": episode.notes}
