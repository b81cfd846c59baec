#!/bin/bash
# Stages each node's share, then trains. Resubmitted, it fetches only what a node lacks and resumes exactly.
#
#   shardtool reshard s3://bucket/raw s3://bucket/even --nodes 4 --ranks-per-node 8
#   sbatch examples/slurm.sbatch s3://bucket/even/manifest.json /nvme/data

#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32

set -euo pipefail
export MANIFEST=$1 LOCAL=$2
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun shardtool stage "$MANIFEST" --to "$LOCAL"

# torchrun takes SLURM's node numbers, so that each node trains on what it has staged.
srun bash -c 'torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \
    --nproc-per-node "${SLURM_GPUS_PER_NODE##*:}" --master-addr "$MASTER_ADDR" examples/train_ddp.py "$MANIFEST" "$LOCAL"'
