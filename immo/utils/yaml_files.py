"""YAML as people write it."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from immo.utils.errors import UserError
from immo.utils.text_files import CODE_FENCE, open_text

MAX_CHARACTERS = 1_000_000
_MAX_VALUES = 200_000
_INDENT_AND_KEY = re.compile(r"^[ \u00a0-]*(?:[\w.-]+[ \u00a0]*:[ \u00a0]*)?", re.MULTILINE)
_FENCED = re.compile(rf"\A\s*{CODE_FENCE.pattern}(\n.*\n){CODE_FENCE.pattern}\s*\Z", re.DOTALL)
_CURLY_QUOTES = re.compile("[\u201c\u201e].*[\u201d\u201c]|\u2018.*\u2019", re.DOTALL)


class _Loader(yaml.SafeLoader):
    """Converts only unambiguous numbers and booleans, accepts tabs, and refuses repeated keys.

    YAML 1.1 makes False of `no`, 8 of `010` and 750 of `12:30`, yet leaves `1e-4` as text. Here `no`, `010`
    and `12:30` stay text, and a setting that wants a boolean or a number converts them itself.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def peek(self, index: int = 0) -> str:
        """The scanner finds structure through this method, and copies text through another."""
        character: str = super().peek(index)
        return " " if character == "\t" else character

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    fault = f"{key.value!r} is already set on line {lines[key.value]}; keep one of the two"
                    raise yaml.MarkedYAMLError(problem=fault, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        if isinstance(node, yaml.ScalarNode) and not node.style and _CURLY_QUOTES.fullmatch(node.value):
            fault = f'{node.value} is in curly quotes, which YAML keeps as text; use straight ones (")'
            raise yaml.MarkedYAMLError(problem=fault, problem_mark=node.start_mark)
        return super().construct_scalar(node)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `_Loader` or another YAML reader would take for something else."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        needs_quotes = "\u00a0" in data or _CURLY_QUOTES.fullmatch(data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if needs_quotes else None)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]*(?:_[0-9]{3})*)",
    "float": r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    for _resolver in (_Loader, _Dumper):
        _resolver.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(values: dict[str, Any]) -> str:
    """Text that `parse_yaml` reads back as the same values."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_CHARACTERS)


def read_yaml(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        values = parse_yaml(file.read(MAX_CHARACTERS + 1), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return values


def parse_yaml(text: str, where: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{where} is over the limit of {MAX_CHARACTERS:,} characters. Is it the right file?")
    # Text copied from a web page brings its code fence and its no-break spaces.
    text = _FENCED.sub(r"\1", text.lstrip("\ufeff").rstrip("\x1a"))
    text = _INDENT_AND_KEY.sub(lambda start: start[0].replace("\u00a0", " "), text)
    indents = "".join(re.findall(r"^[ \t]+(?=[^\s#])", text, re.MULTILINE))
    if " " not in indents:
        text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)
    elif mixed := re.search(r"^\t+ *[^\s#]", text, re.MULTILINE):
        line = text.count("\n", 0, mixed.start()) + 1
        raise UserError(f"{where}, line {line}: the file is indented with tabs and spaces. Use spaces alone.")
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise UserError(_explain(error, text, where)) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid YAML: {error}") from error
    if len(documents) > 1:
        raise UserError(f"{where} holds several YAML documents. Remove the `---` between them.")
    _check_size(documents, where)
    return documents[0] if documents else None


def _explain(error: yaml.MarkedYAMLError, text: str, where: str) -> str:
    problem = error.problem or "it cannot be read"
    if "escape" in problem or "hexadecimal" in problem:
        problem = "a backslash in double quotes starts an escape; use single quotes or forward slashes"
    elif "mapping values are not allowed" in problem:
        problem = "a colon is out of place; check the indent, and put quotes around text that holds `: `"
    elif error.context and error.context_mark:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    line = f", line {error.problem_mark.line + 1}," if error.problem_mark and "\n" in text else ""
    return f"{where}{line} is not valid YAML: {problem}."


def _check_size(value: Any, where: str) -> None:
    """Aliases let a short file hold itself, or expand into billions of values."""
    waiting, count = [value], 0
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict | list):
            count += len(item)
            waiting += item.values() if isinstance(item, dict) else item
        if count > _MAX_VALUES:
            raise UserError(f"{where} expands into more than {_MAX_VALUES:,} values. Check its aliases.")
