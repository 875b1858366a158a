#!/usr/bin/env bash
# Scans a job's input on CPUs and writes its manifest, so that the job's GPUs need not wait for that.
# The arguments are the job's, and those that tell `llmbatch prepare` of its GPUs:
#
#     sbatch slurm/prepare.sbatch --gpus 16 --model DIR prompts.jsonl
#
# slurm/submit-job and slurm/submit-array do that, and queue the job behind it.
#
#SBATCH --job-name=llmbatch-prepare
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --time=4:00:00
set -eu

exec llmbatch prepare "$@"
