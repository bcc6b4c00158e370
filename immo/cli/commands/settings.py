from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from immo.cli.options import JsonOption
from immo.cli.output import print_json, print_table
from immo.cli.reference import all_settings, as_markdown
from immo.utils.errors import UserError


def settings(
    word: Annotated[
        str, Argument(help="Only the settings whose key or meaning holds this, such as ppo.")
    ] = "",
    markdown: Annotated[bool, Option("--markdown", help="Print a Markdown page.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the settings that --set and config files take, with their defaults and meanings."""
    found = [each for each in all_settings() if word.lower() in f"{each.key} {each.description}".lower()]
    if not found:
        raise UserError(f"No setting mentions {word!r}. `immo settings` lists them all.")
    if as_json:
        print_json([asdict(each) for each in found])
    elif markdown:
        print(as_markdown(found))
    else:
        print_table(("key", "default", "meaning"), ((s.key, s.default_text, s.description) for s in found))
