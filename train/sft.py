"""`immo sft` as a script, for make, accelerate launch, torchrun and Slurm."""

import sys

from immo.cli import main

main(["sft", *sys.argv[1:]])
