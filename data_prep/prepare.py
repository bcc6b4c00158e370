"""`immo prep` as a script, for make, accelerate launch, torchrun and Slurm."""

import sys

from immo.cli import main

main(["prep", *sys.argv[1:]])
