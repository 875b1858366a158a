#!/usr/bin/env bash
# Reports on an output folder and checks every byte of it. It fails if a part is missing.
#
#     sbatch --dependency=afterany:JOB slurm/verify.sbatch OUT [OPTION OF VERIFY...]
#
#SBATCH --job-name=llmbatch-verify
#SBATCH --ntasks=1
#SBATCH --time=4:00:00
set -eu

llmbatch status -- "$1"
exec llmbatch verify "${@:2}" -- "$1"
