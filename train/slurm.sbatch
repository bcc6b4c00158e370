#!/bin/bash
# sbatch train/slurm.sbatch train/ppo.py --config paper --out runs/paper
# A requeued job resumes from the last checkpoint. The run folder must be on a shared disk.
#SBATCH --job-name=immo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@600
set -euo pipefail

# Without the --, torchrun takes the script's --run for an option of its own.
[[ $1 == -* ]] || set -- -- "$@"

# Time to save after the signal. torch 2.8 lacks this setting, and waits 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun .venv/bin/torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head_node:29500" \
    "$@"
