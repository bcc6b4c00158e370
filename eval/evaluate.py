"""`immo eval` as a script, for make, accelerate launch, torchrun and Slurm."""

import sys

from immo.cli import main

main(["eval", *sys.argv[1:]])
