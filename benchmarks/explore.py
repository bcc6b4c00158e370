"""The share of a house that the crew explores, against random walks of as many steps, over several seeds.

xvfb-run -a python benchmarks/explore.py FOLDER --seeds 5 --set societies.explore.steps=20
"""

import argparse
from collections import Counter
from pathlib import Path
from statistics import fmean

from immo.cli.playing import RESULTS, play_and_save
from immo.core.episode import Problem
from immo.ensemble import open_ensemble

SIMULATOR = {"members": {"simulator": {"kind": "simulator", "model": "MiniWorld-ThreeRooms-v0"}}}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--config", default="small")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()

    ensemble = open_ensemble(options.config, changes=SIMULATOR, overrides=options.set)
    society, problem = ensemble.society("explore"), Problem("What objects are in the house?")
    results = []
    for seed in map(str, range(options.seeds)):
        episode = play_and_save(ensemble, society, problem, options.folder / seed, name=seed)
        if episode.error:
            raise SystemExit(episode.error)
        results.append(episode.notes[RESULTS])
        print(seed, results[-1], dict(Counter(episode.notes["moves"])), repr(episode.answer), flush=True)
    for name in ("steps", "explored", "random_walk"):
        print(f"mean {name}: {fmean(result[name] for result in results):.3f}")


if __name__ == "__main__":
    main()
