#!/bin/bash
# Two nodes of four GPUs: sbatch examples/train.slurm DATA
# A job that is pre-empted and requeued keeps its id, and so goes on from its checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A new store for each restart. The shared one keeps dead ranks' addresses, and nodes may count restarts differently.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# Each node fills a cache on its own disk. The checkpoint must be where every node can read it.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 4 --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    examples/train_ddp.py --data "$1" --patch-size 96 --workers 6 \
    --cache-dir "${SLURM_TMPDIR:-/tmp}/patchq-$USER" --checkpoint "checkpoint-$SLURM_JOB_ID.pt"
