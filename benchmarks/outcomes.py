"""A study's rows as files to commit: settings, ids and scores, and no data. Tables are made from them.

`python -m benchmarks.outcomes PAGE.md` rewrites each table that stands under `<!-- table: FOLDER ROW -->`.
The others are compared with ROW. If more names follow it, only those rows are shown.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from immo.config.loading import flatten
from immo.config.schema import Config
from immo.evaluation import wording
from immo.evaluation.statistics import paired_test
from immo.utils.files import read_json, write_json

VERSION = 1
_TABLE = re.compile(r"(<!-- table: (\S+) (.+) -->\n)(?:\|.*\n)*")


def save_row(results: Path, about: dict, config: Config, scores: dict[str, float], cpu_seconds: int) -> None:
    """`about` holds the `row`, its `label` and its `place` in the table. `cpu_seconds` are of training."""
    settings = flatten(_without_folders(config.model_dump(mode="json", exclude_defaults=True)))
    record = {"seed": config.seed, "cpu_seconds": cpu_seconds, "settings": settings, "scores": scores}
    write_json(results / f"{about['row']}-{config.seed}.json", {"version": VERSION, **about, **record})


def _without_folders(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def table(folder: Path, against: str, *shown: str) -> str:
    """One line for each row, over its seeds. The test pairs the seeds that it shares with `against`."""
    rows: dict[str, dict[int, dict]] = defaultdict(dict)
    records = [read_json(file, VERSION) for file in folder.glob("*.json")]
    for record in sorted(records, key=lambda record: (record["place"], record["seed"])):
        if not shown or record["row"] in (against, *shown):
            rows[record["row"]][record["seed"]] = record
    lines = [
        f"| row | n | accuracy, by seed | points above `{against}` (95% interval) | CPU minutes to train |",
        "|---" * 5 + "|",
    ]
    for name, seeds in rows.items():
        first = next(iter(seeds.values()))
        cells = [
            f"`{name}`: {first['label']}",
            str(len(first["scores"])),
            ", ".join(wording.percent(fmean(record["scores"].values())) for record in seeds.values()),
            "" if name == against else _difference(seeds, rows.get(against, {})),
            f"{fmean(record['cpu_seconds'] for record in seeds.values()) / 60:.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _difference(ours: dict[int, dict], theirs: dict[int, dict]) -> str:
    pairs = [(ours[seed]["scores"], theirs[seed]["scores"]) for seed in ours if seed in theirs]
    if not pairs:
        return ""
    gains = [fmean(a[id] - b[id] for a, b in pairs) for id in pairs[0][0]]
    test = paired_test(gains)
    return f"{100 * fmean(gains):+.1f} ({wording.interval(test['ci95'])}), {wording.p_value(test['p_value'])}"


def with_tables(page: Path) -> str:
    """FOLDER is relative to the page."""
    return _TABLE.sub(lambda at: at[1] + table(page.parent / at[2], *at[3].split()), page.read_text())


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(with_tables(page))
