"""The manual, as it is written: its links resolve, its names exist, and its snippets run on tiny models."""

import json
import re
import shlex
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest
import typer
import yaml

import immo
from immo.cli import build_app, demo
from immo.cli.commands.settings import all_settings
from immo.config.loading import load_config

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md"]
MANUAL += sorted(ROOT.glob("docs/*.md"))
COMMANDS = typer.main.get_command(build_app())
# These need pretrained models, and are only checked. test_walkthrough.py runs photos.md.
NOT_RUN = {"documents.md", "metaqa.md", "photos.md"}
# The options of vLLM, torchrun, accelerate, hf and benchmarks/.
FOREIGN_OPTIONS = {
    *("--chat-template", "--lora-modules", "--max-loras", "--max-model-len", "--mm-processor-kwargs"),
    *("--shutdown-timeout", "--cpu", "--revision", "--rows", "--seeds", "--replies", "--answers"),
}
SMALLER = {
    "extends": str(ROOT / "configs/tiny.yaml"),
    "prep": {"limit": 8},
    "sft": {"epochs": 1},
    "ppo": {"epochs": 2, "epoch_size": 4, "validation_size": 4},
    "societies": {"recall": {"reply_tokens": 4}, "debate": {"max_tokens": 4}},
}


def pages(paths):
    return pytest.mark.parametrize("page", paths, ids=lambda path: str(path.relative_to(ROOT)))


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def lines_of(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines() if line]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def options_of(command):
    own = {name for parameter in command.params for name in parameter.opts}
    return own.union(*map(options_of, getattr(command, "commands", {}).values()))


def parsed(words):
    command = COMMANDS
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command.make_context("immo", words).params


@pages([*MANUAL, ROOT / "CHANGELOG.md"])
def test_links_resolve(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_leads_to_every_page_and_the_index_to_every_example():
    readme, index = (prose(ROOT / name) for name in ("README.md", "examples/README.md"))
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []
    examples = [*ROOT.glob("examples/*.*"), *ROOT.glob("examples/casts/*"), *ROOT.glob("examples/fra*/*.py")]
    assert [path.name for path in examples if f"{path.name})" not in index] == ["README.md"]


def test_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("immo/**/*.py"), *ROOT.glob("configs/*")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_modules_that_the_architecture_names_exist():
    named = re.findall(r"`(?!tests/)([\w/]+\.py)`", prose(ROOT / "docs/architecture.md"))
    paths = [path.as_posix() for path in ROOT.glob("immo/**/*.py")]
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_every_command_and_extra_is_listed():
    commands, install = (prose(ROOT / "docs" / name) for name in ("commands.md", "install.md"))
    assert [name for name in COMMANDS.commands if f"`{name}" not in commands] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert [extra for extra in project["optional-dependencies"] if f"`{extra}`" not in install] == []
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == project["version"]


@pages(MANUAL)
def test_named_options_settings_and_files_exist(page):
    code = " ".join(re.findall(r"`([^`]+)`", prose(page)))
    known = options_of(COMMANDS) | FOREIGN_OPTIONS | {"--help"}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", code)) - known == set()

    keys = {setting.key for setting in all_settings()}
    sections = "prep|sft|ppo|eval|data|tools|checkpoint"
    named = re.findall(rf"(?<![\w./])(?:(?:{sections})\.[a-z_]+|societies\.[a-z-]+\.[a-z_]+)", code)
    assert {key for key in named if not key.endswith((".py", ".json"))} - keys == set()

    files = re.findall(r"(?<![\w/])(?:examples|benchmarks|train|tests)/[\w/]+\.\w+", page.read_text())
    assert [name for name in files if not (ROOT / name).exists()] == []


@pages(MANUAL)
def test_snippets_parse(page, tmp_path):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for language, block in blocks(page):
        if language == "python":
            compile(block, page.name, "exec")
        elif language == "json":
            json.loads(block)
        elif language == "yaml":
            (tmp_path / "config.yaml").write_text(json.dumps({"extends": "small"} | yaml.safe_load(block)))
            load_config(tmp_path / "config.yaml")
        for words in lines_of(block) if language == "sh" else ():
            assert words[0] != "make" or words[1] in targets, words
            if "immo" in words:
                load_config("small", parsed(words[words.index("immo") + 1 :]).get("overrides") or ())


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A folder with the examples and the demo's run, in which `tiny` is smaller and stands in for `small`."""
    folder, presets = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("presets")
    (folder / "examples").symlink_to(ROOT / "examples")
    for name in ("tiny", "small"):
        (presets / f"{name}.yaml").write_text(json.dumps(SMALLER))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("immo.config.loading.PRESETS", presets)
        patch.setattr(demo, "HELD_OUT_SCENES", 8)
        with chdir(folder):
            demo.run_demo(Path("runs/demo"), seed=0)
        yield folder


@pages([page for page in MANUAL if page.name not in NOT_RUN and blocks(page)])
def test_snippets_run(page, clone, cli, monkeypatch):
    monkeypatch.chdir(clone)
    names = {"immo": immo}
    for language, block in blocks(page):
        block = re.sub(r"(limit[ =]|size=)\d+", r"\g<1>4", block)
        if saved_as := re.match(r"# (\w+\.\w+)\n", block):
            Path(saved_as[1]).write_text(block)
        elif language == "python" and "openai" not in block:
            exec(re.sub(r'"model": "Hugging.*?"', '"build": {"family": "llama"}', block), names)
        elif language == "sh":
            for words in lines_of(block):
                if words[0] == "immo" and words[1] != "serve":
                    outcome = cli(*words[1:])
                    assert outcome.code == 0, f"{shlex.join(words)}\n{outcome.err}"
