#!/usr/bin/env bash
# One job on all the GPUs of its nodes. The arguments are llmbatch's:
#
#     sbatch --nodes=2 slurm/job.sbatch --model DIR prompts.jsonl
#
# For a large input use slurm/submit-job, which scans it in a CPU job first.
# It stops itself a minute before the time limit; submit it again to resume.
#
#SBATCH --job-name=llmbatch
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@60
set -eu

cpus=$((SLURM_CPUS_ON_NODE / ${SLURM_NTASKS_PER_NODE:-1}))
exec srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit --cpus-per-task=$cpus llmbatch "$@"
