"""immo report, export and serve."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from immo.cli import options
from immo.cli.output import print_json, print_table, print_text
from immo.config.endpoint import read_key
from immo.ensemble import open_ensemble
from immo.runs.folder import Run
from immo.utils.errors import import_extra


def report_command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="A run folder, or several to set side by side.")
    ],
    out: Annotated[
        Path | None,
        options.path_option(
            metavar="FILE", help="Default: RUN/report.html; for several runs, immo-report.html."
        ),
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write the scores, curves and transcripts of runs as one HTML file that works offline."""
    from immo.report import write_report

    path = write_report(*map(Run.open, runs), out=out)
    if as_json:
        print_json({"report": str(path)})
    else:
        print_text(str(path))


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="The run folder.")],
    out: Annotated[Path | None, options.path_option(metavar="FOLDER", help="Default: RUN/export.")] = None,
    with_dialogues: Annotated[
        bool, Option("--dialogues", help="Add the training dialogues, with their images, for TRL.")
    ] = False,
    stage: options.StageOption = None,
    society: options.SocietyOption = None,
    overrides: options.SetOption = None,
    trust: options.TrustOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Write a folder that --run opens on any machine, and whose parts peft, transformers and TRL read."""
    source, changes = Run.open(run), options.flags({"society": society})
    ensemble = open_ensemble(run=run, stage=stage, changes=changes, overrides=overrides or (), trust=trust)
    from immo.export import export_run

    folder = out or source.path / "export"
    manifest = export_run(source, ensemble, folder, with_dialogues)
    if as_json:
        return print_json(manifest | {"folder": str(folder)})
    members = [
        (f"{name}/", f"{manifest['stage']} weights for {m['format']}")
        for name, m in manifest["members"].items()
    ]
    dialogues = [
        (entry["file"], f"{entry['rows']} turns for TRL") for entry in manifest["dialogues"].values()
    ]
    print_text(f"Exported to {folder}")
    print_table(("path", "holds"), members + dialogues)


def serve(
    models: options.Models,
    society: options.SocietyOption = None,
    name: Annotated[str, Option(help="The model name that clients ask for.")] = "immo",
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs --key-env.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    key_env: Annotated[
        str | None, Option(metavar="NAME", help="Ask clients for the key in this environment variable.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, help="Requests held at once. More get a 429.")] = 128,
    max_body_mb: Annotated[int, Option(min=1, help="A larger request gets a 413.")] = 16,
    mcp: Annotated[bool, Option("--mcp", help="Also offer the society as an MCP tool, at /mcp.")] = False,
) -> None:
    """Offer a society, and each of its members, as an OpenAI-compatible vision chat model."""
    if mcp:
        import_extra("mcp", "mcp")
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "server")
    from immo.server import app
    from immo.server.limits import Limits
    from immo.server.service import Service

    limits = Limits(max_queue, max_body_mb * 2**20, read_key(key_env))
    ensemble = models.open({"society": society})
    app.serve(Service(ensemble, ensemble.society(), name), limits, host, port, mcp)
