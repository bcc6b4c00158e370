from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from immo.utils.errors import import_extra

Days = Sequence[Mapping[str, Any]]


def plot(runs: Mapping[str, Sequence[Days]], path: Path) -> None:
    """Sellers' wealth in the first condition, and each condition's accuracy. Repeats are averaged."""
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(9, 3.2), layout="constrained")
    wealth, accuracy = figure.subplots(1, 2)
    first = next(iter(runs))
    days = list(zip(*runs[first], strict=True))
    numbers = range(1, len(days) + 1)
    for member in sorted({name for repeats in days for day in repeats for name in day["sellers"]}):
        coins = [[day["sellers"].get(member, {}).get("coins", 0) for day in repeats] for repeats in days]
        wealth.plot(numbers, [sum(each) / len(each) for each in coins], ".-", label=member)
    for condition, repeats in runs.items():
        shares = [
            sum(d["right"] for d in same) / sum(d["n"] for d in same) for same in zip(*repeats, strict=True)
        ]
        accuracy.plot(numbers, shares, ".-", label=condition)
    wealth.set(title=f"Sellers' wealth: {first}", xlabel="day", ylabel="coins", ylim=(0, None))
    accuracy.set(title="Accuracy", xlabel="day", ylim=(0, 1.02))
    wealth.legend()
    accuracy.legend()
    figure.savefig(path, dpi=100)
