#!/usr/bin/env bash
# A job that goes back into the queue when it is pre-empted or runs out of time, and resumes until
# it is done. The arguments are llmbatch's:
#
#     sbatch --partition=scavenger slurm/preemptible.sbatch --model DIR prompts.jsonl
#
# For a large input use slurm/submit-job: a scan that is pre-empted must begin again.
#
#SBATCH --job-name=llmbatch
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
most_restarts=100

# The shell may get the signal too, and must outlive it.
trap : TERM USR1

cpus=$((SLURM_CPUS_ON_NODE / ${SLURM_NTASKS_PER_NODE:-1}))
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit --cpus-per-task=$cpus llmbatch "$@"
status=$?

# 75 is llmbatch's own word that a signal stopped it. 138 and 143 are USR1 and TERM before it ran.
case $status in
75 | 138 | 143) ;;
*) exit $status ;;
esac
# One task of an array has the array's own id, which to Slurm's commands means all the tasks.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
# Slurm does not requeue a job that exits within its grace time, so the job must ask. One that was
# cancelled is no longer RUNNING, and stays cancelled.
if [ "${SLURM_RESTART_COUNT:-0}" -lt $most_restarts ] &&
    [ "$(squeue --noheader --jobs="$job" --format=%T)" = RUNNING ]; then
    scontrol requeue "$job"
fi
exit $status
