"""`immo ppo` as a script, for make, accelerate launch, torchrun and Slurm."""

import sys

from immo.cli import main

main(["ppo", *sys.argv[1:]])
