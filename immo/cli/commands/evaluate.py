"""immo eval, score, compare and sweep."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from immo.cli import options
from immo.cli.output import print_json, print_table, print_text
from immo.config.loading import merge, parse_overrides, validate
from immo.config.members import Stage
from immo.core.episode import Choose
from immo.evaluation import wording
from immo.evaluation.comparison import compare, swap_drop
from immo.evaluation.faithfulness import with_swapped_images
from immo.evaluation.folder import EvalFolder
from immo.evaluation.naming import eval_folder
from immo.evaluation.replies import read_replies, score
from immo.evaluation.runner import evaluate
from immo.evaluation.subjects import announce, task_for
from immo.evaluation.sweep import Point, grid, sweep
from immo.tasks import Task, load_task
from immo.tasks.metrics import Replies, check_exportable, official_export
from immo.utils import processes
from immo.utils.errors import UserError, unknown
from immo.utils.files import Record, write_json
from immo.utils.terminal import say

RequiredTask = Annotated[str, options.TaskOption.__metadata__[0]]
SplitOption = Annotated[
    str | None, Option("--split", metavar="SPLIT", help="train, val or test. Default: test (A-OKVQA: val).")
]
ChooseOption = Annotated[
    Choose | None, Option("--choose", help="How a local model picks a choice. Default: constrained.")
]
ExportOption = Annotated[
    Path | None,
    options.path_option("--export", metavar="FILE", help="Write the answers in the benchmark's own format."),
]

_STAGES = get_args(Stage)
_WIDEST_CONFUSION = 8


@options.with_models
def eval_command(
    models: options.Models,
    task: RequiredTask,
    data: options.DataOption = None,
    split: SplitOption = None,
    limit: options.LimitOption = None,
    question: options.QuestionOption = None,
    society: options.SocietyOption = None,
    choose: ChooseOption = None,
    swap_images: Annotated[
        bool, Option("--swap-images", help="Also run with the images swapped, and report the drop.")
    ] = False,
    out: Annotated[
        Path | None,
        options.path_option("--out", metavar="FOLDER", help="Default: a folder in RUN/evals or runs/evals."),
    ] = None,
    export: ExportOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Score a society on a task. Run it again to resume."""
    ensemble = models.open(
        {"data.path": data, "data.question": question, "society": society, "eval.choose": choose}
    )
    played, problems = ensemble.society(), task_for(ensemble, task, split, limit)
    if export:
        check_exportable(problems)
    if swap_images:
        _check_swappable(problems)
    announce(ensemble, played, problems)

    folder = out or eval_folder(ensemble, problems, played)
    result = evaluate(ensemble, problems, society=played, folder=folder)
    if swap_images:
        say("Again, with the images swapped between problems.")
        swapped = out / "swapped" if out else eval_folder(ensemble, problems, played, swap_images=True)
        _warn(evaluate(ensemble, problems, society=played, folder=swapped, swap_images=True), "Swapped: ")
        result["image_swap"] = swap_drop(folder, swapped) | {"folder": str(swapped)}
    if processes.is_main_process():
        _show(result, as_json)
        say(f"Transcripts and result: {folder}")
        if export:
            _export(problems, {each.id: each.reply for each in EvalFolder(folder).outcomes()}, export)


def score_command(
    replies: Annotated[
        Path, Argument(help='Lines of {"id", "reply"}, such as an eval\'s transcripts.jsonl.')
    ],
    task: RequiredTask,
    data: options.DataOption = None,
    split: SplitOption = None,
    question: options.QuestionOption = None,
    export: ExportOption = None,
    overrides: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Score saved replies. Loads no model."""
    changes = options.flags({"data.path": data, "data.question": question})
    settings = validate(merge(changes, parse_overrides(overrides or ()))).data
    problems = load_task(task, settings, split, need_images=False)
    file = EvalFolder(replies).transcripts if replies.is_dir() else replies
    if export:
        if export.resolve() == file.resolve():
            raise UserError(f"--export would overwrite {file}. Name another file.")
        check_exportable(problems)
    given = read_replies(file, problems)
    _show(score(problems, given), as_json)
    if export:
        _export(problems, given, export)


def compare_command(
    a: Annotated[Path, Argument(help="An eval's folder.")],
    b: Annotated[Path, Argument(help="Another.")],
    show: Annotated[int, Option(min=0, metavar="N", help="Flipped problems to list, each way.")] = 10,
    as_json: options.JsonOption = False,
) -> None:
    """Set two evals side by side on the same problems, with a paired test."""
    result = compare(a, b)
    if result["left_out"]:
        say(
            f"Warning: {result['left_out']} problem(s) are in only one of the two, and are left out.",
            "yellow",
        )
    if len({EvalFolder(folder).result().get("judge", {}).get("model") for folder in (a, b)}) > 1:
        say("Warning: the two were not scored by the same judge. Run them with one eval.judge.", "yellow")
    if as_json:
        return print_json(result)
    print_text(f"A: {a}\nB: {b}\n")
    print_table(["", *wording.SCORE_COLUMNS], ([x.upper(), *wording.score_cells(result[x])] for x in "ab"))
    print_text(f"\nB less A: {wording.difference(result['difference'], result)}")
    for side, flips in (("B", result["gained"]), ("A", result["lost"])):
        listed = f" (the first {show} follow)" if 0 < show < len(flips) else ""
        print_text(f"\n{side} does better on {len(flips)} problem(s){listed}", "bold")
        if flips[:show]:
            rows = ([("(failed)" if v is None else v) for v in flip.values()] for flip in flips[:show])
            print_table(["id", "question", "answer", "A", "B"], rows)


@options.with_models
def sweep_command(
    models: options.Models,
    task: RequiredTask,
    over: Annotated[
        list[str],
        Option("--over", metavar="KEY=A,B", help="Any setting, or `stage`, and its values. Repeat it."),
    ],
    data: options.DataOption = None,
    split: SplitOption = None,
    limit: options.LimitOption = None,
    question: options.QuestionOption = None,
    society: options.SocietyOption = None,
    choose: ChooseOption = None,
    out: Annotated[
        Path | None,
        options.path_option(
            "--out", metavar="FOLDER", help="Holds the evals. Default: RUN/evals or runs/evals."
        ),
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Evaluate every combination of some settings, in one table."""
    changes = {"data.path": data, "data.question": question, "society": society, "eval.choose": choose}
    points, tasks = [], {}
    for settings in grid(over):
        if (weights := settings.get("stage", models.stage)) not in (None, *_STAGES):
            raise UserError(unknown("stage", str(weights), _STAGES))
        swept = [f"{key}={_as_json(value)}" for key, value in settings.items() if key != "stage"]
        ensemble = replace(models, stage=weights, overrides=[*(models.overrides or ()), *swept]).open(changes)
        if (source := repr(ensemble.config.data)) not in tasks:
            tasks[source] = task_for(ensemble, task, split, limit)
        points.append(Point(settings, ensemble, tasks[source]))

    results = sweep(points, out)
    for result in results:
        _warn(result, f"{_as_json(result['settings'])}: ")
    if not processes.is_main_process():
        return
    if as_json:
        return print_json(results)
    keys = list(results[0]["settings"])
    names = [key.rpartition(".")[2] for key in keys]
    header = [*(names if len(set(names)) == len(names) else keys), *wording.SCORE_COLUMNS]
    print_table([*header, "vs first", *wording.COST_COLUMNS], map(_sweep_row, results))


def _sweep_row(result: Record) -> list[str]:
    settings = [
        v if isinstance(v, str) else _as_json(v).replace('"', "") for v in result["settings"].values()
    ]
    test = result["versus_first"]
    versus = f"{100 * test['difference']:+.1f}, {wording.p_value(test['p_value'])}" if test else "-"
    return [*settings, *wording.score_cells(result), versus, *wording.cost_cells(result)]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _check_swappable(task: Task) -> None:
    if not any(example.problem.image and example.answer is not None for example in task.examples):
        raise UserError("--swap-images needs problems that have both an image and an answer. Leave it out.")
    with_swapped_images(task.examples, seed=0)


def _warn(result: Record, about: str = "") -> None:
    for caution in wording.cautions(result):
        say(f"Warning: {about}{caution}", "yellow")


def _show(result: Record, as_json: bool) -> None:
    _warn(result)
    if as_json:
        return print_json(result)
    rows = [("all", result), *result["groups"].items()]
    print_table(["", *wording.SCORE_COLUMNS], ([name, *wording.score_cells(row)] for name, row in rows))
    if 0 < len(confusion := result.get("confusion", {})) <= _WIDEST_CONFUSION:
        print_text("")
        header = ["right \\ said", *next(iter(confusion.values()))]
        print_table(header, ([right, *said.values()] for right, said in confusion.items()))
    if "per_problem" in result:
        costs = zip(wording.cost_cells(result), wording.COST_COLUMNS, strict=True)
        print_text(f"\nPer problem: {', '.join(' '.join(cost) for cost in costs)}")
    for note in wording.notes(result):
        print_text(note)
    if swap := result.get("image_swap"):
        print_text(wording.swap(swap))


def _export(task: Task, replies: Replies, file: Path) -> None:
    try:
        write_json(file, official_export(task, replies))
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give --export another file.") from error
    say(f"Exported: {file}")
    if len(replies) < task.size:
        say(
            f"Warning: it answers {len(replies)} of {task.size} problems; official scorers need all.",
            "yellow",
        )
