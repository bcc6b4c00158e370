"""Two evals side by side, on the problems that both posed."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from immo.evaluation.folder import EvalFolder
from immo.evaluation.outcomes import Outcome, accuracy_of
from immo.evaluation.statistics import paired_test
from immo.utils.errors import UserError
from immo.utils.files import Record


def compare(a: Path, b: Path, *, only_with_images: bool = False) -> Record:
    """Of two finished evals. `difference` is b's accuracy less a's; `gained` is where b does better."""
    sides = []
    for folder in (EvalFolder(Path(a)), EvalFolder(Path(b))):
        folder.result()
        sides.append([outcome for outcome in folder.outcomes() if outcome.has_image or not only_with_images])
    comparison = compare_outcomes(*sides)
    comparison["a"]["folder"], comparison["b"]["folder"] = str(a), str(b)
    return comparison


def compare_outcomes(a: Sequence[Outcome], b: Sequence[Outcome]) -> Record:
    in_b = {outcome.id: outcome for outcome in b}
    pairs = [(outcome, in_b[outcome.id]) for outcome in a if outcome.id in in_b]
    if changed := [first.id for first, second in pairs if first.digest != second.digest]:
        raise UserError(
            f"{len(changed)} id(s), such as {changed[0]!r}, name different problems in the two evals. "
            "Evaluate both on the same data."
        )
    left_out = len(a) + len(b) - 2 * len(pairs)
    pairs = [(first, second) for first, second in pairs if first.answer is not None]
    if not pairs:
        raise UserError(
            "The two evals share no problem that has an answer. Give both the same --task and --split."
        )
    differences = [second.score - first.score for first, second in pairs]
    gained = [_flip(first, second) for first, second in pairs if second.score > first.score]
    lost = [_flip(first, second) for first, second in pairs if second.score < first.score]
    return {
        "n": len(pairs),
        "left_out": left_out,
        "a": accuracy_of([first for first, _ in pairs]),
        "b": accuracy_of([second for _, second in pairs]),
        "difference": fmean(differences),
        **paired_test(differences),
        "gained": gained,
        "lost": lost,
    }


def swap_drop(plain: Path, swapped: Path) -> Record:
    """What swapping the pictures costs, over the problems that have one."""
    comparison = compare(swapped, plain, only_with_images=True)
    return {
        "n": comparison["n"],
        "own": comparison["b"],
        "swapped": comparison["a"],
        "drop": comparison["difference"],
        "ci95": comparison["ci95"],
        "p_value": comparison["p_value"],
        "test": comparison["test"],
    }


def _flip(a: Outcome, b: Outcome) -> Record:
    return {"id": a.id, "question": a.question, "answer": a.answer, "a": a.reply, "b": b.reply}
