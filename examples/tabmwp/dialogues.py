"""Training dialogues for TabMWP, written by rules from each problem's table and worked solution.

The Observer copies the table out or, with `turns: 1`, the rows that the Reasoner asks for. The Reasoner
quotes the rows that matter, calls the calculator if there is anything to compute, and answers. These rules
write training data only: no society that is scored from pictures runs them.

A small model loses its place in a bare list of numbers. So numbers keep the name of their row or column.
"""

import json
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path

from immo import calculator

NUMBER = r"-?\$?\d[\d,]*(?:\.\d+)?(?<!,)"
WHOLE_TABLE = "What is in the table?"
SOME_ROWS = "What are the rows for "


@dataclass
class Step:
    """answer: what the result means, where it is not the answer itself."""

    rows: list[list[str]]
    expression: str | None = None
    answer: str | None = None


def write(example, turns=0):
    table = rows_of(example.caption)
    steps = (rule(example, table) for rule in RULES)
    step = next(filter(None, steps), None)
    if step is None:
        return None
    question = question_for(step, example.problem.question, table) if turns else WHOLE_TABLE
    read = reading(table, question)
    quoted = [with_columns(row, table) for row in step.rows if question == WHOLE_TABLE]
    action = f"calculator({step.expression})" if step.expression else "Ready."
    return [
        *([("ask", question), ("observe", read)] if turns else [("caption", read)]),
        ("act", f"{as_text(quoted)}\n{action}".strip()),
        ("answer", step.answer or calculator(step.expression)),
    ]


def question_for(step, problem, table):
    """The Reasoner has not seen the table, so it can ask only for rows that the problem names."""
    named = [row for row in named_rows(table, problem) if row in step.rows]
    known = {number.lstrip("-") for number in numbers_in(f"{as_text(named)} {problem}")}
    if not named or len(named) < len(step.rows) or not known >= set(numbers_in(step.expression or "")):
        return WHOLE_TABLE
    return f"{SOME_ROWS}{'; '.join(mention_of(row[0], problem)[0] for row in named)}?"


def reading(table, question):
    """The Observer's true reply."""
    if not question.startswith(SOME_ROWS):
        return as_text(table)
    return as_text(with_columns(row, table) for row in named_rows(table, question.removeprefix(SOME_ROWS)))


async def table_text(problem, *, file):
    """Stands in for the Observer, and gives its true reply without encoding the picture."""
    return reading(rows_of(tables_in(file)[problem.image.source]), problem.question)


@cache
def tables_in(file):
    """The text of each picture's table, by the picture's path. benchmarks/tabmwp.py writes the file."""
    return json.loads(Path(file).read_bytes())["tables"]


def numbers_in(text):
    """A minus is a sign only at the start of a cell."""
    return re.findall(r"(?:(?<=\| )-)?\d+(?:[.:]\d+)?", re.sub(r"(?<=\d),(?=\d{3})|\$", "", text))


def rows_of(table):
    """The cells as the picture shows them: the leaves of a stem-and-leaf plot have no commas there."""
    table = table.replace(",", "") if table.startswith("Stem") else table
    return [[cell.strip() for cell in line.split("|")] for line in table.splitlines()]


def as_text(rows):
    return "; ".join(" ".join(" | ".join(row).split()) for row in rows)


def with_columns(row, table):
    """In a wide table, each cell follows the name of its column."""
    header = table[0]
    if len(header) < 3 or len(row) != len(header) or row == header or ":" in header[-1]:
        return row
    return [row[0], *(f"{name}: {cell}" for name, cell in zip(header[1:], row[1:], strict=True) if cell)]


def labelled(function, terms):
    listed = (f"{re.sub(r'[][(),:]', '', label)}: {term}" for label, term in terms)
    return f"{function}({', '.join(listed)})"


def bare(number):
    return re.sub(r"[$,]", "", number)


def is_number(cell):
    return bool(re.fullmatch(NUMBER, cell))


def mention_of(label, text):
    """Where the text names the label, in the singular or the plural."""
    words = (re.sub("(y|s)?$", "(?:y|ies|e?s)?", re.escape(word), count=1) for word in label.split())
    return label and re.search(rf"(?<!\w){' '.join(words)}(?!\w)", text, re.IGNORECASE)


def named_rows(table, text):
    """In the order in which the text names them. Of `red pen` and `dark red pen`, the longer wins."""
    found = []
    for row in sorted(table, key=lambda row: -len(row[0])):
        if re.search(r"\d", " ".join(row[1:])) and (mention := mention_of(row[0], text)):
            found.append((at := mention.start(), row))
            text = text[:at] + "#" * len(row[0]) + text[at + len(row[0]) :]
    return [row for _, row in sorted(found)]


def stem_and_leaf(example, table):
    if table[0][0] != "Stem":
        return None
    question, rows = example.problem.question.rpartition(". ")[2], [row for row in table[1:] if row[1]]

    def listed(rows):
        return ", ".join(f"{stem}0+[{leaves}]" for stem, leaves in rows)

    if "first row" in example.rationales[0]:
        return Step(rows[:1], f"min({listed(rows[:1])})")
    if "last row" in example.rationales[0]:
        return Step(rows[-1:], f"max({listed(rows[-1:])})")
    if exactly := re.search(r"exactly \$?(\d+)", question):
        rows = [row for row in table[1:] if int(row[0]) == int(exactly[1]) // 10]
        return Step(rows, f"count([{listed(rows)}]=={exactly[1]})")
    least = re.search(r"at least \$?(\d+)", question)
    below = re.search(r"(?:fewer|less|shorter) than \$?(\d+)", question)
    lower, upper = f"{least[1]}<=" if least else "", f"<{below[1]}" if below else ""
    bounds = " and ".join(bound[0] for bound in (least, below) if bound)
    return Step([[bounds]], f"count({lower}[{listed(table[1:])}]{upper})")


def statistic(example, table):
    if asked := re.search(r"What is the (mean|median|mode|range) of", example.problem.question):
        return Step([], labelled(asked[1], ((row[0], bare(row[-1])) for row in table if is_number(row[-1]))))


def rate_of_change(example, table):
    _, _, between = example.problem.question.partition("rate of change between")
    if len(rows := named_rows(table, between)) == 2:
        return Step(rows, f"{bare(rows[1][1])}-{bare(rows[0][1])}")


def multiple(example, table):
    if example.rationales[0].startswith("Count by"):
        return Step([], f"{table[1][1]}*{table[-1][0]}")


def share(example, table):
    question, solution = example.problem.question, example.rationales[0]
    if re.search("What (is the probability|fraction)", question):
        part = bare(re.search(r"\\frac\{([\d,$]+)\}", solution)[1])
        total = labelled("sum", ((row[0], "+".join(map(bare, row[1:]))) for row in table[1:]))
        words = set(re.findall(r"\w+", question.lower().rpartition("what")[2]))
        holding = [row for row in table if part in map(bare, row[1:])]
        if holding:
            row = max(holding, key=lambda row: len(words & set(row[0].lower().split())))
            return Step([row], f"{part}/{total}")


def verdict(rows, expression, if_true, if_false):
    return Step(rows, expression, if_true if calculator(expression) == "true" else if_false)


def yes_or_no(example, table):
    question = example.problem.question
    if "shortage or a surplus" in question:
        [row] = [row for row in table if row[0] == re.search(rf"price of ({NUMBER})", question)[1]]
        larger = labelled("max", [("shortage", bare(row[1])), ("surplus", bare(row[2]))])
        return Step([row], larger, calculator(larger).partition(":")[0])
    if "linear or nonlinear" in question:
        (x1, y1), (x2, y2), (x3, y3) = table[1:4]
        return verdict([], f"({y2}-{y1})/({x2}-{x1})==({y3}-{y2})/({x3}-{x2})", "linear", "nonlinear")
    if "relation a function" in question:
        xs = ",".join(row[0] for row in table[1:])
        return verdict([], f"count(unique({xs}))==count({xs})", "yes", "no")
    if has := re.search(rf"has ({NUMBER})\. Does \w+ have enough(.*)", question):
        rows = named_rows(table, has[2])
        return verdict(rows, f"{'+'.join(bare(row[1]) for row in rows)}<={bare(has[1])}", "yes", "no")


def comparison(example, table):
    """The choices name rows or columns, and the one with the greatest or least number is wanted."""
    choices, solution = example.problem.choices, example.rationales[0]
    question = example.problem.question.rpartition(". ")[2]
    for grid in (table, list(map(list, zip(*table, strict=False)))):
        rows = [next(iter(named_rows(grid, choice)), None) for choice in choices]
        if not choices or None in rows or not all(is_number(cell) for row in rows for cell in row[1:]):
            continue
        asked = [n for n, name in enumerate(grid[0]) if n and mention_of(name, question)]
        columns = asked if len(asked) == 1 else range(1, len(rows[0]))
        form = "abs({})" if "absolute value" in solution else "{}"
        terms = [(row[0], form.format("+".join(bare(row[n]) for n in columns))) for row in rows]
        wanted = rows[choices.index(example.answer)]
        for pick in ("max", "min"):
            if calculator(labelled(pick, terms)) == calculator(labelled(pick, [terms[rows.index(wanted)]])):
                # The call names its rows. They are quoted only where a column must be picked.
                picked = grid is table and len(columns) < len(table[0]) - 1
                return Step(rows if picked else [], labelled(pick, terms), example.answer)


def arithmetic(example, table):
    """The solution's equations as one expression: each result is replaced by what gave it."""
    solution = example.rationales[0].replace("\u00d7", "*").replace("\u2212", "-").replace("\u00f7", "/")
    solution = re.sub(r"(\d+)\\frac\{(\d+)\}\{(\d+)\}", r"(\1+\2/\3)", solution)
    solution = bare(re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2", solution))
    cells = re.findall(r"\d+(?:\.\d+)?", bare(example.caption))
    spelling = {Fraction(cell): cell for cell in cells}
    results = {}

    def operand(match):
        value = Fraction(match[0])
        earlier = None if "*" in match.string else results.pop(value, None)  # A factor is never a result.
        return earlier or (spelling.get(value, match[0]) if "." in match[0] else match[0])

    expression = None
    for left, right in re.findall(
        r"([\d(][\d.()+\-*/ ]*[-+*/][\d.()+\-*/ ]*) = (?:.* = )?(\d+(?:\.\d+)?)", solution
    ):
        expression = re.sub(r"\d+(?:\.\d+)?", operand, left.replace(" ", ""))
        results[Fraction(right)] = (
            expression if re.fullmatch(r"[\d.]+\*[\d./]+", expression) else f"({expression})"
        )
    if expression and not example.problem.choices:
        return Step(rows_used(example, table), expression)


def rows_used(example, table):
    if table[0][-1] == "Frequency":
        listed = re.match(r"Find the rows? for ((?:\d+,? (?:and )?)+)", example.rationales[0])
        return named_rows(table, listed[1] if listed else "")
    return named_rows(table[is_header(table) :], example.problem.question)


def is_header(table):
    return len(table[0]) > 2 or not re.search(r"\d", table[0][-1])


def look_up(example, table):
    answer = bare(example.answer)
    holding = [row for row in table if {answer, f"{answer}.00"} & set(map(bare, row))]
    holding = holding or named_rows(table, example.answer)
    named = rows_used(example, table)
    rows = [row for row in holding if row in named] or holding
    return Step(rows[:1], answer=example.answer) if rows or example.problem.choices else None


RULES = (
    stem_and_leaf,
    statistic,
    rate_of_change,
    multiple,
    share,
    yes_or_no,
    comparison,
    arithmetic,
    look_up,
)
