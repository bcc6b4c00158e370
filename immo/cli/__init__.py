"""The command line. Each module in `commands` has a `register(app)`, and imports torch only when run."""

import errno
import importlib
import pkgutil
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from immo.cli import commands
from immo.errors import UserError
from immo.terminal import console, printable

_CURES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space; the same command then resumes."),
    **dict.fromkeys((errno.EACCES, errno.EROFS), "Choose a place that you may read and write."),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"immo {version('immo')}")
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()
    def immo(
        _: Annotated[
            bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
        ] = False,
    ) -> None:
        """Inner monologues and societies of mind that can be trained."""

    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main(arguments: list[str] | None = None) -> None:
    try:
        build_app()(arguments, prog_name="immo")
    except UserError as error:
        console.print(f"Error: {printable(str(error))}", soft_wrap=True)
        sys.exit(2)
    except OSError as error:
        if error.errno not in _CURES:
            raise
        where = f" ({error.filename})" if error.filename else ""
        console.print(printable(f"Error: {error.strerror}{where}. {_CURES[error.errno]}"), soft_wrap=True)
        sys.exit(2)
