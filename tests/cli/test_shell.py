import os
import subprocess
import sys
import tomllib
from pathlib import Path


def test_version_is_the_packages(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    outcome = cli("--version")
    assert (outcome.code, outcome.out) == (0, f"immo {project['version']}\n")


def test_bash_completes_commands_options_and_values():
    script = """
    eval "$(immo --show-completion)"
    offer() {
        COMP_WORDS=(immo "$@"); COMP_CWORD=$#
        $(complete -p immo | grep -o '_immo[a-z_]*') immo
        echo "${COMPREPLY[*]}"
    }
    offer ser; offer serve --key; offer serve --stage p
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
    assert printed.splitlines() == ["serve", "--key-env", "ppo"]
