from pathlib import Path
from typing import Annotated

from typer import Option

from immo.cli import options
from immo.cli.output import print_json, print_table, print_text, print_turn


def demo(
    out: Annotated[
        Path | None, options.path_option(metavar="RUN", help="The run folder. Default: runs/demo-SEED.")
    ] = None,
    seed: Annotated[int, Option(metavar="N")] = 0,
    overrides: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Run the whole method on a generated world of shapes, offline, in a few minutes."""
    from immo.cli.demo import run_demo
    from immo.ensemble import open_ensemble
    from immo.report import write_report
    from immo.runs.folder import Run
    from immo.tasks import shapes

    out = out or Path(f"runs/demo-{seed}")
    stages = run_demo(out, seed, overrides or ())
    report = write_report(Run.open(out))
    if as_json:
        print_json({"stages": stages, "report": str(report)})
        return

    print_table(
        ["stage", "held-out scenes", "accuracy", "95% interval", "Observer truthful"],
        [
            [
                name,
                r["n"],
                f"{r['accuracy']:.1%}",
                "{:.1%} to {:.1%}".format(*r["ci95"]),
                f"{r['truthfulness']:.1%}",
            ]
            for name, r in stages.items()
        ],
    )
    ensemble, example = open_ensemble(run=out, trust=True), shapes.examples("shapes", "test")[0]
    print_text(f"\n{example.problem.question}  ({' | '.join(example.problem.choices)})", style="bold")
    list(ensemble.play([ensemble.job(ensemble.society(), example.problem, on_turn=print_turn)]))
    print_text(f"The right answer: {example.answer}\n\nReport: {report}")
