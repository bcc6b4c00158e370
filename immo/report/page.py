"""Fills the template. Text reaches the page only through its escaping, or as JSON that is never markup."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from immo.evaluation import wording
from immo.report.browser import browser_data
from immo.report.curves import ppo_charts, sft_charts
from immo.report.scores import read_tables
from immo.runs.folder import Run
from immo.utils.errors import UserError
from immo.utils.files import write_atomically


def write_report(run: Run, out: Path | None = None) -> Path:
    """From the run's metrics and its finished evals. Default: RUN/report.html."""
    config, metrics, tables = run.config, run.metrics(), read_tables(run)
    browser = browser_data(tables)
    trained = [record["member"] for record in metrics if "member" in record]
    members = list(dict.fromkeys([*config.members, *trained]))
    speakers = {*trained, *(speaker["member"] for speaker in browser["speakers"])}
    script = _asset("browser.js")

    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(_asset("report.html")).render(
        name=run.path.resolve().name,
        cast={name: member.label for name, member in config.members.items() if name in speakers},
        members=members,
        tables=tables,
        sft=sft_charts(metrics),
        ppo=ppo_charts(metrics),
        wording=wording,
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(browser | {"members": members}, separators=(",", ":")).replace("<", "\\u003c"),
    )
    out = out or run.path / "report.html"
    try:
        write_atomically(out, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Give --out another file.") from error
    return out


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")
