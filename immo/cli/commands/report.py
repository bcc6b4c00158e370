from pathlib import Path
from typing import Annotated

from typer import Argument

from immo.cli.options import JsonOption, path_option
from immo.cli.output import print_json, print_text
from immo.runs.folder import Run


def report_command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="A run folder, or several to set side by side.")
    ],
    out: Annotated[
        Path | None,
        path_option(metavar="FILE", help="Default: RUN/report.html; for several runs, immo-report.html."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write the scores, curves and transcripts of runs as one HTML file that works offline."""
    from immo.report import write_report

    path = write_report(*map(Run.open, runs), out=out)
    if as_json:
        print_json({"report": str(path)})
    else:
        print_text(str(path))
