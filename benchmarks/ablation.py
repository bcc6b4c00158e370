"""What each part of the method is worth on the shapes world: `make ablation`. The same command resumes."""

import argparse
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from immo.cli.demo import HELD_OUT_SCENES, measure
from immo.config.loading import load_config
from immo.data import load_task
from immo.ensemble import open_ensemble
from immo.evaluation.statistics import wilson_interval
from immo.evaluation.wording import interval, percent
from immo.runs.folder import Run
from immo.training import pipeline
from immo.training.stage import Request
from immo.utils.files import write_json

TINY = load_config("tiny")
MINDSTORM = str(Path(__file__).parent.parent / "examples" / "tiny_mindstorm.yaml")
WARM_OBSERVER = ("members.observer={{run: '{warm}', stage: sft}}", "sft.members=[reasoner]")
WARM_REASONER = ("members.reasoner={{run: '{warm}', stage: sft}}",)
# The controls are shown as many target answers as PPO is, twice over.
ON_TARGET = (
    "prep.task=shapes",
    f"prep.limit={TINY.ppo.epochs * TINY.ppo.epoch_size}",
    "prep.direct_share=0",
    "sft.epochs=2",
)
# Groups of four on a quarter of the problems: as many episodes as plain PPO.
IN_GROUPS = (f"ppo.epoch_size={TINY.ppo.epoch_size // 4}", f"ppo.batch_size={TINY.ppo.batch_size // 4}")
BY_GROUPS = ("ppo.advantage=group", *IN_GROUPS)


@dataclass(frozen=True)
class Row:
    """sft: the settings of a warm-up of its own, or None for the common one. ppo: None for no PPO."""

    label: str
    sft: Sequence[str] | None = None
    ppo: Sequence[str] | None = None
    society: str | None = None
    config: str = "tiny"
    folder: str | None = None


def with_turns(turns: int, *more: str) -> Sequence[str]:
    return (*WARM_OBSERVER, f"societies.monologue.turns={turns}", f"prep.turns={turns}", *more)


def recipe(label: str, name: str) -> Row:
    return Row(label, ppo=[f"ppo.recipe={name}", *IN_GROUPS])


ROWS = {
    "blind": Row("Reasoner blind (SFT)", society="blind"),
    "caption": Row("caption only (SFT)", society="caption-only"),
    "sft": Row("SFT"),
    "sft-twice": Row(
        "SFT for twice as long", [f"sft.epochs.{m}={2 * n}" for m, n in TINY.sft.epochs.items()]
    ),
    "observer-tuned": Row(
        "Observer alone, tuned on target answers", (WARM_OBSERVER[0], *ON_TARGET, "society=observer-alone")
    ),
    "caption-tuned": Row(
        "caption only, tuned on target answers",
        (*WARM_OBSERVER, *WARM_REASONER, *ON_TARGET, "society=caption-only"),
    ),
    "reasoner": Row("PPO, Reasoner only", ppo=["ppo.members=[reasoner]"]),
    "observer": Row("PPO, Observer only", ppo=["ppo.members=[observer]"]),
    "alternating": Row("PPO, alternating (2 turns, GAE)", ppo=[]),
    "bf16-sampler": Row(
        "PPO, alternating, sampled in bfloat16",
        ppo=[f"members.{name}={{{{dtype: float32, sampler_dtype: bfloat16}}}}" for name in TINY.members],
    ),
    "group": Row("PPO, group advantages", ppo=BY_GROUPS),
    "group-unscaled": Row("PPO, group advantages, unscaled", ppo=[*BY_GROUPS, "ppo.scale_rewards=none"]),
    "group-dapo": Row(
        "PPO, group advantages, with DAPO's loss",
        ppo=[*BY_GROUPS, "ppo.scale_rewards=mean", "ppo.loss_type=dapo"],
    ),
    "branch": Row("PPO, credit by branching", ppo=["ppo.advantage=branch", *IN_GROUPS]),
    "branch-mean": Row(
        "PPO, credit by branching, scaled by the mean",
        ppo=["ppo.advantage=branch", "ppo.scale_rewards=mean", *IN_GROUPS],
    ),
    "grpo": recipe("GRPO", "grpo"),
    "dr-grpo": recipe("Dr. GRPO", "dr_grpo"),
    "dapo": recipe("DAPO", "dapo"),
    "rloo": recipe("RLOO", "rloo"),
    "rejection": recipe("rejection sampling", "rejection"),
    "early": Row(
        "PPO, up to 3 turns, 0.05 a question",
        with_turns(3, "societies.monologue.early_answer=true"),
        ["ppo.question_cost=0.05"],
    ),
    "turns-0": Row("PPO, 0 turns", with_turns(0), []),
    "turns-1": Row("PPO, 1 turn", with_turns(1), []),
    "turns-3": Row("PPO, 3 turns", with_turns(3), []),
    "mindstorm-sft": Row(
        "mindstorm, SFT",
        (WARM_OBSERVER[0], "sft.members=[reasoner, leader]"),
        config=MINDSTORM,
        folder="mindstorm",
    ),
    "mindstorm": Row(
        "mindstorm, PPO on three members",
        (WARM_OBSERVER[0], "sft.members=[reasoner, leader]"),
        [],
        config=MINDSTORM,
    ),
}


def run_row(name: str, seed: int, root: Path) -> dict:
    row, warm = ROWS[name], (root / "sft").absolute()
    out = root / (row.folder or name) if row.sft is not None or row.ppo is not None else warm

    def train(
        stage: str, out: Path, config: str, settings: Sequence[str], source: Path | None = None
    ) -> None:
        if not Run(out).stage(stage).get("finished"):
            overrides = [setting.format(warm=warm) for setting in settings]
            getattr(pipeline, stage)(
                Request(out, config, source, changes={"seed": seed}, overrides=overrides)
            )

    train("sft", warm, "tiny", ())
    if row.sft is not None:
        train("sft", out, row.config, row.sft)
    if row.ppo is not None:
        train("ppo", out, row.config, [*(row.sft or ()), *row.ppo], warm if row.sft is None else None)
    ensemble = open_ensemble(run=out, stage="sft" if row.ppo is None else "ppo")
    task = load_task("shapes", ensemble.config.data, limit=HELD_OUT_SCENES)
    result = measure(ensemble, task, ensemble.society(row.society))
    curve = [m for m in Run(out).metrics() if "val_accuracy" in m] if row.ppo is not None else []
    return {
        "version": 1,
        "n": result["n"],
        "accuracy": result["accuracy"],
        "truthfulness": result["truthfulness"],
        "questions": result["per_problem"]["questions"],
        "curve": [[m["generated_tokens"], m["val_accuracy"]] for m in curve],
    }


def pooled(results: Sequence[dict]) -> tuple[float, tuple[float, float]]:
    """The seeds share their scenes, so the interval is that of one seed's worth of them."""
    accuracy, n = statistics.fmean(result["accuracy"] for result in results), results[0]["n"]
    return accuracy, wilson_interval(accuracy * n, n)


def table(results: dict[str, list[dict]]) -> str:
    lines = [
        "| | accuracy | 95% interval | by seed | Observer truthful | questions | tokens generated |",
        "|---" * 7 + "|",
    ]
    for name, seeds in results.items():
        accuracy, bounds = pooled(seeds)
        tokens = [seed["curve"][-1][0] for seed in seeds if seed["curve"]]
        cells = [
            ROWS[name].label,
            percent(accuracy),
            interval(bounds),
            ", ".join(f"{100 * seed['accuracy']:.1f}" for seed in seeds),
            percent(statistics.fmean(seed["truthfulness"] for seed in seeds)),
            f"{statistics.fmean(seed['questions'] for seed in seeds):.2f}",
            f"{statistics.fmean(tokens) / 1000:.0f}k" if tokens else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: dict[str, list[dict]], path: Path) -> None:
    figure = Figure(figsize=(12, 5), layout="constrained")
    bars, curves = figure.subplots(1, 2)
    for name, seeds in reversed(results.items()):
        accuracy, (low, high) = pooled(seeds)
        color = "silver" if ROWS[name].ppo is None else "steelblue"
        bars.barh(
            ROWS[name].label,
            accuracy,
            xerr=[[max(accuracy - low, 0)], [max(high - accuracy, 0)]],
            color=color,
        )
    bars.set(xlabel="accuracy on held-out scenes", xlim=(0, 1))
    for name in ("alternating", "group", "branch", "reasoner", "observer"):
        if name in results:
            curves.plot(*zip(*results[name][0]["curve"], strict=True), marker="o", label=ROWS[name].label)
    curves.set(xlabel="tokens generated in PPO", ylabel="validation accuracy (first seed)")
    curves.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.rows:
            root = arguments.out / f"seed-{seed}"
            if not (root / f"{name}.json").exists():
                write_json(root / f"{name}.json", run_row(name, seed, root))

    found = {name: sorted(arguments.out.glob(f"seed-*/{name}.json")) for name in ROWS}
    results = {
        name: [json.loads(file.read_text()) for file in files] for name, files in found.items() if files
    }
    (arguments.out / "table.md").write_text(table(results) + "\n")
    plot(results, arguments.out / "ablation.png")
    print(table(results))


if __name__ == "__main__":
    main()
