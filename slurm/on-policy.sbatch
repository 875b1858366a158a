#!/usr/bin/env bash
# A resident teacher and its trainer in one allocation. The words before -- are the options of
# `llmbatch serve`, and those after it are the trainer's command:
#
#     sbatch --nodes=2 slurm/on-policy.sbatch --model DIR -- python train.py
#
# The teacher takes the first TEACHER_NODES nodes (1). The command runs once on each of the others,
# when the teacher is ready, and finds it at TEACHER_URL. That URL carries a key, made for this job
# unless LLMBATCH_API_KEY is set. The job ends with either of the two, and has its exit code.
#
#SBATCH --job-name=llmbatch-on-policy
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
set -eu

refuse() {
    echo "on-policy.sbatch: $1" >&2
    exit 2
}

options=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    [[ $1 != --api-key* ]] || refuse "give the key as LLMBATCH_API_KEY, so that the trainer gets it"
    options+=("$1")
    shift
done
[ $# -gt 1 ] || refuse "give the options of llmbatch serve, then --, then the trainer's command"
shift

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
count=${TEACHER_NODES:-1}
[[ $count =~ ^[1-9][0-9]*$ && $count -lt ${#nodes[@]} ]] ||
    refuse "TEACHER_NODES is $count, and must leave the trainer one of the ${#nodes[@]} nodes"
LLMBATCH_API_KEY=${LLMBATCH_API_KEY:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}
[[ $LLMBATCH_API_KEY =~ ^[[:alnum:]._~-]+$ ]] ||
    refuse "LLMBATCH_API_KEY goes into a URL, so it may have only letters, digits and . _ ~ -"
export LLMBATCH_API_KEY

# step_on FIRST COUNT ARGUMENT...: becomes an srun with a task on each of those nodes.
step_on() {
    local IFS=,
    exec srun --nodelist="${nodes[*]:$1:$2}" --nodes="$2" --ntasks="$2" --kill-on-bad-exit \
        --cpus-per-task="$SLURM_CPUS_ON_NODE" "${@:3}"
}

# This script runs on the first node, and so does the teacher's rank 0, which writes the file.
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
step_on 0 "$count" --mpi="${SLURM_MPI_TYPE:-pmix}" llmbatch serve --host=0.0.0.0 --port=0 \
    "${options[@]}" --address-file="$folder/address" &
teacher=$!
until [ -f "$folder/address" ]; do
    kill -0 $teacher 2>/dev/null || { wait $teacher && exit 1 || exit; }
    sleep 0.2
done

# By the address that Slurm has for the node, since its own name may be unknown to the others.
host=$(sinfo --noheader --nodes="${nodes[0]}" --format=%o | head -n 1)
url=$(<"$folder/address")
export TEACHER_URL=http://llmbatch:$LLMBATCH_API_KEY@$host:${url##*:}
step_on "$count" $((${#nodes[@]} - count)) "$@" &
trainer=$!

status=0
wait -n || status=$?
if kill -0 $trainer 2>/dev/null; then
    echo "on-policy.sbatch: the teacher has ended before the trainer" >&2
    exit $((status == 0 ? 1 : status))
fi
# srun passes USR1 on, and the teacher then ends as it does on TERM.
kill -USR1 $teacher 2>/dev/null || true
wait
exit $status
