#!/usr/bin/env bash
# The end of a nightly run: checks its output, adds a report, and publishes both by one rename.
#
# usage: publish.sbatch RUN DESTINATION PYTHON
#
#SBATCH --ntasks=1
#SBATCH --time=4:00:00
set -eu
run=$1 destination=$2 python=$3

llmbatch status "$run/out"
llmbatch verify --config "$run/job.json" "$run/out"
"$python" -m llmbatch report "$run/out" -o "$run/out/report.html"
touch "$run/verified"
mv --no-target-directory "$run/out" "$destination"
