"""A run's finished evals: one table for each set of problems, one row for each eval."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from immo.config.loading import flatten
from immo.evaluation.comparison import compare_outcomes, swap_drop
from immo.evaluation.folder import EvalFolder
from immo.evaluation.outcomes import Outcome
from immo.runs.folder import Run
from immo.utils.files import Record
from immo.utils.terminal import say

_STAGES = {"base": "Untrained", "sft": "SFT", "ppo": "PPO"}


@dataclass
class Row:
    """`detail` tells it from rows of the same stage and society. `versus` tests it against the row above."""

    folder: EvalFolder
    result: Record
    settings: Record
    outcomes: list[Outcome]
    detail: str = ""
    versus: Record | None = None
    swap: Record | None = None

    @property
    def stage(self) -> str:
        return _STAGES[self.result["stage"]]

    @property
    def about(self) -> str:
        swapped = "images swapped" if self.result["swap_images"] else ""
        return ", ".join(filter(None, [self.result["society"], self.detail, swapped]))


@dataclass
class Table:
    """`swapped` holds the evals with swapped images whose drop stands beside a row."""

    title: str
    rows: list[Row]
    swapped: list[Row]


def read_tables(run: Run) -> list[Table]:
    by_problems = defaultdict(list)
    for path in sorted(run.evals.glob("**/eval.json"), key=lambda path: (path.stat().st_mtime, path)):
        folder = EvalFolder(path.parent)
        if not folder.finished:
            say(f"Left out, because it is not finished: {folder.path}")
            continue
        row = Row(folder, folder.result(), folder.settings(), folder.outcomes())
        by_problems[row.result["task"], row.result["split"], row.settings["problems"]].append(row)
    society = run.config.society.rpartition(":")[2]
    return [_table(rows, society) for _, rows in sorted(by_problems.items())]


def _table(rows: list[Row], trained_society: str) -> Table:
    def place(row: Row) -> tuple[bool, str, int]:
        society = row.result["society"]
        return society == trained_society, society, list(_STAGES).index(row.result["stage"])

    rows.sort(key=place)
    for row in rows:
        row.detail = _what_differs(row, [other for other in rows if place(other) == place(row)])
    shown, swapped = [], []
    for row in rows:
        unswapped = row.settings | {"swap_images": False}
        twin = next((r for r in rows if place(r) == place(row) and r.settings == unswapped), None)
        scored = any(outcome.has_image and outcome.answer is not None for outcome in row.outcomes)
        if row.result["swap_images"] and twin and scored:
            twin.swap = swap_drop(twin.folder.path, row.folder.path)
            swapped.append(row)
        else:
            shown.append(row)
    for above, row in pairwise(shown):
        row.versus = compare_outcomes(above.outcomes, row.outcomes) if row.result["n"] else None

    result, size = rows[0].result, len(rows[0].outcomes)
    count = f"{size:,} of {result['split_size']:,}" if result["split_size"] > size else f"{size:,}"
    name = result["task"].replace("\\", "/").rstrip("/").rpartition("/")[2]
    return Table(f"{name} ({result['split']}), {count} problems", shown, swapped)


def _what_differs(row: Row, alike: Sequence[Row]) -> str:
    own, others = flatten(row.settings), [flatten(other.settings) for other in alike]
    keys = [key for key in own if key != "swap_images" and any(o.get(key) != own[key] for o in others)]
    uses = Counter(key.rpartition(".")[2] for key in keys)
    short = {key: name if uses[name := key.rpartition(".")[2]] == 1 else key for key in keys}
    return ", ".join(f"{short[key]}={own[key]}" for key in keys)
