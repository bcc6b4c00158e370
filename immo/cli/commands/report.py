from pathlib import Path
from typing import Annotated

from typer import Argument

from immo.cli.options import JsonOption, path_option
from immo.cli.output import print_json, print_text
from immo.runs.folder import Run


def report_command(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path | None, path_option(metavar="FILE", help="Default: RUN/report.html.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run's scores, curves and transcripts as one HTML file that works offline."""
    from immo.report import write_report

    path = write_report(Run.open(run), out)
    if as_json:
        print_json({"report": str(path)})
    else:
        print_text(str(path))
