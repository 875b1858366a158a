#!/usr/bin/env bash
# A task of an array whose tasks share one output folder. The arguments are llmbatch's:
#
#     sbatch --array=0-15 slurm/array.sbatch --model DIR -o OUT prompts.jsonl
#
# slurm/submit-array does that, after a CPU job that scans the input, and queues the final check.
# `llmbatch status OUT` prints the --array that redoes just the tasks that failed.
#
#SBATCH --job-name=llmbatch
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@60
set -eu

exec srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" llmbatch --shard array "$@"
